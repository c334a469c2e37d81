//! libpq's password file and service file.

use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::address::Parameters;
use super::settings::{Environment, Host, Settings, default_folder, is_parameter};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// `None` if there is no such file.
fn read(path: &Path, is_secret: bool) -> Result<Option<Vec<u8>>, String> {
    let cannot = |why: &dyn std::fmt::Display| format!("cannot use {}: {why}", path.display());
    let metadata = match path.metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        metadata => metadata.map_err(|error| cannot(&error))?,
    };
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(cannot(&"it is not a plain file of at most 16 MiB"));
    } else if is_secret && metadata.mode() & 0o077 != 0 {
        return Err(cannot(&"others have access to it; chmod it to 0600"));
    }
    let (file, mut bytes) = (std::fs::File::open(path), Vec::new());
    file.and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .map_err(|it| cannot(&it))?;
    Ok(Some(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec()))
}

/// The password for `host`, or why there is none.
pub(super) fn password(settings: &Settings, host: &Host) -> Result<Vec<u8>, String> {
    let path = &settings.password_file;
    let text = read(path, true)?.ok_or_else(|| format!("there is no {}", path.display()))?;
    let name = if host.name == default_folder() { "localhost" } else { &host.name };
    find_password(&text, [name, &host.port.to_string(), &settings.database, &settings.user])
        .ok_or_else(|| format!("no line of {} matches", path.display()))
}

/// Lines are `host:port:database:user:password`. A lone `*` matches anything, and a backslash escapes.
pub(super) fn find_password(text: &[u8], wanted: [&str; 4]) -> Option<Vec<u8>> {
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"#"));
    lines.into_iter().find_map(|line| {
        let mut rest = line.strip_suffix(b"\r").unwrap_or(line);
        for wanted in wanted {
            let (value, after) = field(rest);
            if value != wanted.as_bytes() && !rest.starts_with(b"*:") {
                return None;
            }
            rest = after?;
        }
        Some(field(rest).0)
    })
}

/// The first field, and what follows its colon if it has one.
fn field(mut rest: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut value = Vec::new();
    loop {
        match rest {
            [] => return (value, None),
            [b':', after @ ..] => return (value, Some(after)),
            [b'\\', byte, after @ ..] | [byte, after @ ..] => {
                value.push(*byte);
                rest = after;
            }
        }
    }
}

/// The parameters of the service `name`, from the user's file or else the system's.
pub(super) fn service(
    name: &str,
    home: &Path,
    variable: Environment<'_>,
) -> Result<Parameters, String> {
    let own =
        variable("PGSERVICEFILE").map_or_else(|| home.join(".pg_service.conf"), PathBuf::from);
    let system = variable("PGSYSCONFDIR").unwrap_or_else(|| "/etc/postgresql-common".into());
    let paths = [own, Path::new(&system).join("pg_service.conf")];
    for path in &paths {
        let text = read(path, false)?.unwrap_or_default();
        let found = find_service(&String::from_utf8_lossy(&text), name).map_err(|line| {
            format!(
                "line {line} of {} is not one of libpq's keywords, \"=\" and a value",
                path.display()
            )
        })?;
        if let Some(parameters) = found {
            return Ok(parameters);
        }
    }
    let [own, system] = paths.each_ref().map(|path| path.display());
    Err(format!("PostgreSQL's service {name:?} is in neither {own} nor {system}"))
}

/// The error is the number of a faulty line.
pub(super) fn find_service(text: &str, name: &str) -> Result<Option<Parameters>, usize> {
    let mut lines = (1..).zip(text.lines().map(str::trim));
    let heading = format!("[{name}]");
    if !lines.any(|(_, line)| line.starts_with(&heading)) {
        return Ok(None);
    }
    let mut parameters = Parameters::new();
    for (number, line) in lines.take_while(|(_, line)| !line.starts_with('[')) {
        match line.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
            _ if line.is_empty() || line.starts_with('#') => {}
            Some((name, value)) if is_parameter(name) && name != "service" => {
                parameters.entry(name.into()).or_insert(value.into());
            }
            _ => return Err(number),
        }
    }
    Ok(Some(parameters))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::seeded;
    use super::*;

    #[test]
    fn first_matching_line_gives_the_password() {
        let text =
            b"#*:*:*:*:comment\nh:1:d:u\nh:1:\\*:u:star\nh:*:d:*:a\\:b\\\\:c\r\n*:*:*:*:last\\";
        let find = |host, database| find_password(text, [host, "1", database, "u"]).unwrap();
        assert_eq!(
            [find("h", "d"), find("h", "*"), find("x", "d")],
            [&b"a:b\\"[..], b"star", b"last\\"]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn escaped_fields_match_themselves_alone(
            fields in prop::array::uniform5("[a:\\\\* é]{1,5}"),
            end in "\r?\n|",
        ) {
            let escaped = fields.each_ref().map(|it| it.replace('\\', "\\\\").replace(':', "\\:").replace('*', "\\*"));
            let text = escaped.join(":") + &end;
            let [host, port, database, user, password] = fields.each_ref().map(String::as_str);
            let find = |user| find_password(text.as_bytes(), [host, port, database, user]);
            prop_assert_eq!((find(user), find("other")), (Some(password.into()), None));
        }

        #[test]
        fn service_has_its_own_section_alone(
            value in "[!-~]([ -~]*[!-~])?",
            other in "[^\\[]*",
            end in " ?\r?\n\n?",
        ) {
            let lines = ["[ab]", &other, " [a]", "# note", &format!("password={value}"), "[b]", "host=h"];
            let expected = Parameters::from([("password".into(), value)]);
            prop_assert_eq!(find_service(&lines.join(&end), "a"), Ok(Some(expected)));
            prop_assert_eq!(find_service(&lines.join(&end), "c"), Ok(None));
        }
    }
}
