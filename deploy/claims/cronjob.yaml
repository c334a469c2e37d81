# A nightly job that succeeds once a day, even if Kubernetes starts two pods for it. It needs rbac.yaml, and an image
# with perkey in it.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: report
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: perkey
          restartPolicy: OnFailure
          containers:
            - name: report
              image: registry.example/report:1.0
              command: [perkey, run, --once-per, day, --timeout, 2h, report, --, /app/report]
              env:
                - {name: PERKEY_STORE, value: "k8s://"}
                # A day starts at midnight in this zone. Keep it the same as timeZone.
                - {name: TZ, value: UTC}
