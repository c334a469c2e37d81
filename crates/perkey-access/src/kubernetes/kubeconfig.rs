//! Finding the server and the credentials: in kubeconfigs, merged as kubectl merges them, or in the pod.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::Source;
use crate::{Error, file};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// A list, text or flag that is null or absent is empty, as it is to Go.
fn or_empty<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Declares a struct whose fields may all be null or absent.
macro_rules! section {
    ($name:ident, $case:literal { $($(#[$attribute:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, rename_all = $case)]
        pub(super) struct $name {
            $($(#[$attribute])* #[serde(deserialize_with = "or_empty")] pub(super) $field: $type,)*
        }
    };
}

section!(File, "kebab-case" {
    current_context: String,
    clusters: Vec<Named>,
    contexts: Vec<Named>,
    users: Vec<Named>,
});

section!(Named, "kebab-case" {
    name: String,
    cluster: Cluster,
    context: Context,
    user: User,
});

section!(Context, "kebab-case" {
    cluster: String,
    user: String,
    namespace: String,
});

section!(Cluster, "kebab-case" {
    server: String,
    tls_server_name: String,
    insecure_skip_tls_verify: bool,
    certificate_authority: PathBuf,
    certificate_authority_data: String,
    proxy_url: String,
    extensions: Vec<Extension>,
});

section!(Extension, "kebab-case" {
    name: String,
    extension: Value,
});

section!(User, "kebab-case" {
    client_certificate: PathBuf,
    client_certificate_data: String,
    client_key: PathBuf,
    client_key_data: String,
    token: String,
    #[serde(rename = "tokenFile")]
    token_file: PathBuf,
    username: String,
    password: String,
    r#as: String,
    as_uid: String,
    as_groups: Vec<String>,
    as_user_extra: BTreeMap<String, Vec<String>>,
    auth_provider: Option<AuthProvider>,
    exec: Option<Exec>,
});

section!(AuthProvider, "kebab-case" {
    name: String,
    config: BTreeMap<String, String>,
});

section!(Exec, "camelCase" {
    api_version: String,
    command: PathBuf,
    args: Vec<String>,
    env: Vec<Variable>,
    install_hint: String,
    provide_cluster_info: bool,
    interactive_mode: String,
});

section!(Variable, "camelCase" {
    name: String,
    value: String,
});

/// What the current context says.
pub(super) struct Settings {
    pub(super) cluster: Cluster,
    pub(super) user: User,
    /// Empty if it names none.
    pub(super) namespace: String,
}

pub(super) fn is_set(path: &Path) -> bool {
    !path.as_os_str().is_empty()
}

/// A kubeconfig that exists but cannot be used is an error. Falling back on the pod's account could reach another
/// cluster.
pub(super) fn load(source: &Source) -> Result<Settings, Error> {
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let paths = match (source, &listed) {
        (Source::File(path), _) => return choose(vec![parse(path, &file::read_text(path)?)?]),
        (_, Some(list)) => std::env::split_paths(list).filter(|path| is_set(path)).collect(),
        (Source::Default, None) => {
            Vec::from_iter(std::env::home_dir().map(|it| it.join(".kube/config")))
        }
        (Source::VariableOrPod, None) => Vec::new(),
    };
    let mut files = Vec::new();
    for path in &paths {
        files.extend(file::read_if_present(path)?.map(|text| parse(path, &text)).transpose()?);
    }
    match listed {
        _ if !files.is_empty() => choose(files),
        Some(list) => Err(Error::new(format!("KUBECONFIG names no file that exists: {list:?}"))),
        None => in_pod(),
    }
}

pub(super) fn parse(path: &Path, text: &str) -> Result<File, Error> {
    // The parser's own message quotes the lines around the fault, which may hold a token.
    let documents = serde_saphyr::from_multiple::<File>(text).map_err(|error| {
        let line =
            error.location().map(|at| format!(" near line {}", at.line())).unwrap_or_default();
        Error::new(format!(
            "the kubeconfig is not valid{line} of {}; `kubectl config view` shows why",
            path.display()
        ))
    })?;
    let mut file = documents.into_iter().next().unwrap_or_default();
    let folder = std::path::absolute(path).unwrap_or_default();
    let resolve = |path: &mut PathBuf| {
        if is_set(path) {
            *path = folder.with_file_name(&path);
        }
    };
    for Named { cluster, user, .. } in file.clusters.iter_mut().chain(&mut file.users) {
        let files = [&mut user.client_certificate, &mut user.client_key, &mut user.token_file];
        files.into_iter().chain([&mut cluster.certificate_authority]).for_each(resolve);
        // A bare command is looked for on the PATH.
        let commands = user.exec.iter_mut().map(|exec| &mut exec.command);
        commands.filter(|command| command.components().count() > 1).for_each(resolve);
    }
    Ok(file)
}

/// The first file to give a value or a name wins.
pub(super) fn choose(files: Vec<File>) -> Result<Settings, Error> {
    let find = |kind: &str, list: fn(&File) -> &Vec<Named>, name: &str| {
        let found = files.iter().flat_map(list).find(|named| named.name == name);
        found.ok_or_else(|| {
            Error::new(format!("the kubeconfig has no {kind} {name:?}; see `kubectl config view`"))
        })
    };
    let current = files.iter().map(|file| &file.current_context).find(|name| !name.is_empty());
    let current = current.ok_or_else(|| {
        Error::new("the kubeconfig has no current context; run `kubectl config use-context`")
    })?;
    let context = &find("context", |file| &file.contexts, current)?.context;
    let user = (!context.user.is_empty()).then(|| find("user", |file| &file.users, &context.user));
    let mut user = user.transpose()?.map(|named| named.user.clone()).unwrap_or_default();
    let mut cluster = find("cluster", |file| &file.clusters, &context.cluster)?.cluster.clone();
    if !cluster.server.contains("://") {
        let has_authority = is_set(&cluster.certificate_authority)
            || !cluster.certificate_authority_data.is_empty();
        let uses_tls = has_authority || cluster.insecure_skip_tls_verify;
        cluster.server.insert_str(0, if uses_tls { "https://" } else { "http://" });
        // Nobody has asked for credentials to be sent in the clear.
        user = if uses_tls { user } else { User::default() };
    }
    Ok(Settings { cluster, user, namespace: context.namespace.clone() })
}

fn in_pod() -> Result<Settings, Error> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let Some((host, port)) =
        variable("KUBERNETES_SERVICE_HOST").zip(variable("KUBERNETES_SERVICE_PORT"))
    else {
        return Err(Error::new(
            "there is no kubeconfig and no pod's service account: KUBERNETES_SERVICE_HOST and \
             KUBERNETES_SERVICE_PORT are not both set; outside a pod, set KUBECONFIG",
        ));
    };
    let (host, account) =
        (if host.contains(':') { format!("[{host}]") } else { host }, Path::new(SERVICE_ACCOUNT));
    let (server, certificate_authority) =
        (format!("https://{host}:{port}"), account.join("ca.crt"));
    Ok(Settings {
        cluster: Cluster { server, certificate_authority, ..Cluster::default() },
        user: User { token_file: account.join("token"), ..User::default() },
        namespace: file::read_if_present(&account.join("namespace"))?
            .unwrap_or_default()
            .trim()
            .to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "current-context: c\ncontexts:\n- {name: c, context: {cluster: k, user: u, namespace: n}}\n\
        clusters:\n- name: k\n  cluster: {server: 'https://h', certificate-authority: ca.pem}\n\
        users:\n- name: u\n  user:\n    token: hunter2\n    exec: {command: ./bin/login, args: [1], env: null}\n";

    #[test]
    fn paths_are_relative_to_their_own_file() {
        let first = parse(
            "/a/config".as_ref(),
            "current-context: c\nusers: [{name: u, user: {tokenFile: t}}]",
        );
        let files = vec![first.unwrap(), parse("/b/config".as_ref(), SAMPLE).unwrap()];
        assert_eq!(
            files[1].users[0].user.exec.as_ref().unwrap().command,
            Path::new("/b/bin/login")
        );
        let Settings { cluster, user, namespace } = choose(files).unwrap();
        assert_eq!(
            (cluster.certificate_authority, user.token_file),
            ("/b/ca.pem".into(), "/a/t".into())
        );
        assert_eq!((&*user.token, &*namespace), ("", "n"));
    }
}
