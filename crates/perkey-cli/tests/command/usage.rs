//! Keys, flags and the choice of store.

use crate::sandbox::Sandbox;

#[test]
fn any_text_is_a_key_and_stays_inside_the_store() {
    let sandbox = Sandbox::new();
    let long = "é".repeat(256);
    let keys = ["../x", "../../x", "/x", "a/b", "a", "A", "ünï", ".", "-n", "a b", &long];
    for key in keys {
        let line = format!("perkey run --once --store ./in/here -- '{key}' -- printenv PERKEY_KEY");
        assert_eq!(sandbox.run(&line).is(0, "").stdout, format!("{key}\n"));
    }
    assert_eq!(sandbox.files("in").len(), 1);
    assert_eq!(sandbox.files("in/here").len(), 4);
    // A success and a history for each.
    assert_eq!(sandbox.files("in/here/done").len(), 2 * keys.len());
}

#[test]
fn wrong_usage_is_named_and_touches_nothing() {
    let sandbox = Sandbox::new();
    let long = "x".repeat(513);
    for (arguments, says) in [
        ("''", "the key is empty"),
        (&long, "513 bytes"),
        ("'a\tb'", "control character"),
        ("", "no KEY"),
        ("--once --slots 2 k", "cannot be used with"),
        ("--once --once-for v k", "cannot be used with"),
        ("-n -w 1 k", "cannot be used with"),
        ("--once-for '' k", "is empty"),
        ("--unless '' k", "is empty"),
        ("--once-per 0 k", "the period is zero"),
        ("--once-per fortnight k", "minute, hour, day"),
        ("--slots 0 k", "1 to 1000"),
        ("-w soon k", "such as 1.5s"),
        ("--timeout 0 k", "more than zero"),
        ("--ttl 0.1 k", "1 second to"),
        ("-E 256 k", "0..=255"),
        ("--once-per 1M k", "write month, or 1m"),
        ("--store etcd-1.internal k", "etcd://etcd-1.internal"),
        ("--store k8s k", "k8s://"),
        ("--store locks k", "./locks"),
        ("--store '' k", "address is empty"),
        ("--store mysql://127.0.0.1:1 k", "unknown scheme"),
    ] {
        sandbox.run(&format!("perkey run {arguments} -- touch ran")).is(2, says);
    }
    sandbox.run("env PERKEY_STORE= perkey run k -- touch ran").is(2, "address is empty");
    sandbox.run("env TZ=No/Where perkey run --once-per day k -- touch ran").is(2, "No/Where");
    for line in ["perkey run k", "perkey run k touch ran", "perkey run k touch -a ran"] {
        sandbox.run(line).is(2, "put -- before the command");
    }
    sandbox.run("perkey check k abc").is(2, "TOKEN");
    assert!(!sandbox.has("ran") && !sandbox.has("store") && !sandbox.has(".local"));
}

#[test]
fn habits_from_other_tools_are_told_what_perkey_calls_it() {
    let sandbox = Sandbox::new();
    for (arguments, says) in [
        ("run -o k -- touch ran", "--leave-running"),
        ("run --nonblock k -- touch ran", "-n or --no-wait"),
        ("run --nb k touch ran", "-n or --no-wait"),
        ("run k -c 'touch ran'", "-- sh -c"),
        ("run --once v2 k -- touch ran", "--once-for VALUE"),
        ("run --once=v2 k -- touch ran", "--once-for VALUE"),
        ("run --once k touch ran", "put -- before the command"),
        ("run --onse k -- touch ran", "'--once'"),
        ("--store ./s run k touch ran", "put -- before the command"),
        ("-n job.lock touch ran", "perkey run [OPTIONS] KEY -- COMMAND"),
        ("/run/job.lock touch ran", "perkey run [OPTIONS] KEY -- COMMAND"),
        ("unlock k", "perkey revoke KEY"),
        ("list", "perkey ls"),
        ("forgte k", "'forget'"),
    ] {
        sandbox.run(&format!("perkey {arguments}")).is(2, says);
    }
    assert!(!sandbox.has("ran"));
}

#[test]
fn command_that_is_not_found_is_told_why() {
    let sandbox = Sandbox::new();
    for (name, text) in [
        ("dos", "#!/bin/sh\r\ntrue\r\n"),
        ("dos-env", "#!/usr/bin/env sh\r\ntrue\r\n"),
        ("orphan", "#!/opt/none/python -u\n"),
    ] {
        std::fs::write(sandbox.path("text"), text).unwrap();
        sandbox.run(&format!("install text {name}")).is(0, "");
    }
    for (command, says) in [
        ("'true && true'", "sh -c"),
        ("FOO=1 true", "env NAME=VALUE"),
        ("cd x", "part of the shell"),
        ("./dos", "CRLF"),
        ("./dos-env", "CRLF"),
        ("./orphan", "names \"/opt/none/python\""),
        ("orphan", "write ./orphan"),
        ("''", "is empty"),
        ("nonesuch", "on PATH"),
    ] {
        sandbox.run(&format!("perkey run k -- {command}")).is(127, says);
    }
    sandbox.run("perkey run k -- ./bin").is(126, "it is a folder");
}

#[test]
fn command_gets_the_store_in_full() {
    let sandbox = Sandbox::new();
    let store_of = |run: &str| sandbox.run(&format!("{run} k -- printenv PERKEY_STORE")).stdout;
    let path = |name| format!("{}\n", sandbox.path(name).display());
    assert_eq!(store_of("perkey run --store ./here"), path("here"));
    assert_eq!(store_of("env -u PERKEY_STORE perkey run"), path(".local/state/perkey"));
    let not_utf8 = "perkey run --store \"./$(printf '\\377')\" k -- sh -c 'cd /; perkey check'";
    sandbox.run(not_utf8).is(0, "");
}

#[test]
fn default_store_is_under_home_whatever_xdg_says() {
    let sandbox = Sandbox::new();
    let bare = "env -u PERKEY_STORE XDG_STATE_HOME=$HOME/xdg";
    sandbox.run(&format!("{bare} perkey run --once k -- true")).is(0, "");
    let same = "perkey --store file://$HOME/.local/state/perkey run --once k -- false";
    sandbox.run(same).is(0, "skipped");

    let pod = "KUBERNETES_SERVICE_HOST=127.0.0.1";
    sandbox.run(&format!("{bare} {pod} perkey run k -- true")).is(0, "other pods do not share");
    sandbox.run(&format!("env {pod} perkey run k -- true")).is(0, "");
}

#[test]
fn help_has_examples_and_completions_load() {
    let sandbox = Sandbox::new();
    for line in ["perkey --help", "perkey run --help"] {
        assert!(sandbox.run(line).is(0, "").stdout.contains("Examples:\n  perkey run"));
    }
    sandbox.run("perkey").is(2, "Examples:");
    let short = sandbox.run("perkey run -h").stdout;
    assert!(short.lines().count() < 24 && short.contains("--once-per"), "{short}");
    let loaded = sandbox.run("$RUN '. <(perkey completions bash); complete -p perkey'");
    assert!(loaded.is(0, "").stdout.contains("_perkey"));
}

#[test]
fn huge_file_in_a_variable_is_refused_unread() {
    let sandbox = Sandbox::new();
    let huge = sandbox.path("huge");
    std::fs::File::create(&huge).unwrap().set_len(17 << 20).unwrap();
    let huge = huge.display();
    sandbox.run(&format!("env TZ=:{huge} perkey run --once-per day k -- true")).is(2, "1 MiB");

    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap();
    let postgres = format!("postgres://u@{address}?sslrootcert=system&sslnegotiation=direct");
    for store in [format!("etcds://{address}"), format!("rediss://{address}"), postgres] {
        let ended = sandbox.run(&format!("env SSL_CERT_FILE={huge} perkey ls --store '{store}'"));
        ended.is(69, "over 16 MiB");
    }
}
