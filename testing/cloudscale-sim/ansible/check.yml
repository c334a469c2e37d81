# Drives the simulator with the vendor's own client. Run it with scripts/check-cloudscale-sim.
- name: Create, change and delete all five kinds of object
  hosts: localhost
  connection: local
  gather_facts: false
  tasks:
    - name: Refuse to run against anything but loopback
      ansible.builtin.assert:
        that: lookup('env', 'CLOUDSCALE_API_URL') is match('http://127[.]0[.]0[.]1:[0-9]+/v1$')

    - name: Create a balancer
      cloudscale_ch.cloud.load_balancer: &balancer
        name: check
        flavor: lb-standard
        zone: lpg1
        tags: {purpose: check}
      register: balancer

    - name: Create a pool
      cloudscale_ch.cloud.load_balancer_pool: &pool
        name: tcp/http
        load_balancer: "{{ balancer.uuid }}"
        algorithm: round_robin
        protocol: tcp
      register: pool

    - name: Create a member
      cloudscale_ch.cloud.load_balancer_pool_member: &member
        name: 10.0.0.1:30080
        load_balancer_pool: "{{ pool.uuid }}"
        address: 10.0.0.1
        subnet: aaaaaaaa-0000-4000-8000-000000000001
        protocol_port: 30080
      register: member

    - name: Create a listener
      cloudscale_ch.cloud.load_balancer_listener: &listener
        name: tcp/80
        pool: "{{ pool.uuid }}"
        protocol: tcp
        protocol_port: 80
      register: listener

    - name: Create a health monitor
      cloudscale_ch.cloud.load_balancer_health_monitor:
        pool: "{{ pool.uuid }}"
        type: http
        http: {url_path: /livez}
      register: monitor

    - name: Check what was created
      ansible.builtin.assert:
        that:
          - "[balancer, pool, member, listener, monitor] | reject('changed') | list == []"
          - balancer.status == 'running'
          - balancer.vip_addresses | map(attribute='version') | list == [4, 6]
          - balancer.tags.purpose == 'check'
          - pool.load_balancer.uuid == balancer.uuid
          - member.subnet.cidr == '10.0.0.0/16'
          - listener.timeout_member_connect_ms == 5000
          - monitor.http.url_path == '/livez' and monitor.http.expected_codes == ['200']

    - name: Ask for the same balancer again
      cloudscale_ch.cloud.load_balancer: *balancer
      register: result
      failed_when: result is changed or result.uuid != balancer.uuid

    - name: Change the listener
      cloudscale_ch.cloud.load_balancer_listener:
        <<: *listener
        allowed_cidrs: [192.0.2.0/24]
      register: result
      failed_when: result.uuid != listener.uuid or result.allowed_cidrs != ['192.0.2.0/24']

    - name: Change one HTTP option of the monitor
      cloudscale_ch.cloud.load_balancer_health_monitor:
        uuid: "{{ monitor.uuid }}"
        http: {method: HEAD}
      register: result
      failed_when: result.http.method != 'HEAD' or result.http.url_path != '/livez'

    # The first round must find each object, and the second must not.
    - name: Delete the health monitor
      cloudscale_ch.cloud.load_balancer_health_monitor: {uuid: "{{ monitor.uuid }}", state: absent}
      loop: [true, false]
      register: result
      failed_when: &wrong result is failed or result.changed != item

    - name: Delete the listener
      cloudscale_ch.cloud.load_balancer_listener: {uuid: "{{ listener.uuid }}", state: absent}
      loop: [true, false]
      register: result
      failed_when: *wrong

    - name: Delete the member
      cloudscale_ch.cloud.load_balancer_pool_member:
        <<: *member
        state: absent
      loop: [true, false]
      register: result
      failed_when: *wrong

    - name: Delete the pool
      cloudscale_ch.cloud.load_balancer_pool:
        <<: *pool
        state: absent
      loop: [true, false]
      register: result
      failed_when: *wrong

    - name: Delete the balancer
      cloudscale_ch.cloud.load_balancer: {uuid: "{{ balancer.uuid }}", state: absent}
      loop: [true, false]
      register: result
      failed_when: *wrong
