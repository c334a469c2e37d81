//! The properties of the parsers of kubeconfigs and proxy variables.

use http::Uri;
use perkey_fuzz::{Parser, lines};

use super::kubeconfig::{Cluster, Settings, User, choose, is_set, parse};
use super::transport::Transport;
use crate::proxy::{self, Proxy};

const KUBECONFIG: &str = "\
current-context: c
contexts:
- {name: c, context: {cluster: k, user: u, namespace: n}}
clusters:
- name: k
  cluster: &k {server: 'https://h:6443/', certificate-authority: ca.pem, proxy-url: 'socks5://p'}
- {name: copy, cluster: *k}
users:
- name: u
  user:
    token: hunter2
    as-user-extra: {a/b: [c]}
    exec: {command: ./bin/login, args: [1], env: null}
";

#[test]
fn any_setting_is_read_or_refused() {
    let variables = [
        "https://api.test:6443\nme:p%40ss@proxy.test:3128\n.other.test, 10.0.0.0/8,::2",
        "http://[2001:db8::1]\nsocks5h://me:pw@[::1]:1080\n",
    ];
    perkey_fuzz::run([
        Parser::of_text("proxy variables", &variables, proxy_variables),
        Parser::of_text("kubeconfig", &[KUBECONFIG], kubeconfig),
        Parser::of_text(
            "server",
            &["HTTPS://me:pw@h:6443/k8s/", "http://[::1]", "https://h/a?b#c"],
            server,
        ),
    ]);
}

/// The lines are a target, the proxy variable and `NO_PROXY`. A proxy's URL is for messages, so it has no login.
fn proxy_variables(text: &str) -> Option<()> {
    let [target, proxy, exempt] = lines(text);
    let variable = |name: &str| Some(if name == "NO_PROXY" { exempt } else { proxy }.to_owned());
    let Proxy { url, .. } = proxy::choose(&target.parse().ok()?, variable).ok()??;
    assert!(!url.authority().unwrap().as_str().contains('@'));
    assert_eq!(Proxy::parse("", &url.to_string()).unwrap().url, url);
    Some(())
}

/// Each file is named by an absolute path, and a syntax error quotes nothing.
fn kubeconfig(text: &str) -> Option<()> {
    let file = parse("/a/config".as_ref(), text);
    let file = file.inspect_err(|error| assert!(!error.to_string().contains("hunter"))).ok()?;
    let settings = choose(vec![file]).ok()?;
    let (cluster, user) = (&settings.cluster, &settings.user);
    for path in [&cluster.certificate_authority, &user.client_key, &user.token_file] {
        assert!(path.is_absolute() || !is_set(path));
    }
    super::impersonation(user).ok()?;
    Transport::new(settings).ok().map(drop)
}

/// A request's path is appended to the server's URL, and must arrive as a path.
fn server(text: &str) -> Option<()> {
    let cluster = Cluster { server: text.into(), ..Cluster::default() };
    let settings = Settings { cluster, user: User::default(), namespace: String::new() };
    let Transport { server, url, .. } = Transport::new(settings).ok()?;
    let request: Uri = format!("{server}/version").parse().unwrap();
    assert!(request.path().ends_with("/version") && request.authority() == url.authority());
    assert!(!url.authority().unwrap().as_str().contains('@'));
    Some(())
}
