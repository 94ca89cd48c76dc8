//! Parses the URLs of the API server and of the proxy in front of it.

use std::net::IpAddr;

use hyper::Uri;
use ipnet::IpNet;

/// kube panics if a request's path makes the URL longer than 64 KiB.
const MAX_URL_BYTES: usize = 2048;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "{setting}{} is not a usable URL; write it as {form}",
    text.as_ref().map(|text| format!(" {text:?}")).unwrap_or_default()
)]
pub struct UrlError {
    /// The flag, field or variable that gave the URL.
    setting: String,
    /// This is `None` for a URL that is too long or may hold a password, which stays out of the log.
    text: Option<String>,
    form: &'static str,
}

impl UrlError {
    fn new(setting: &str, text: &str, form: &'static str) -> Self {
        let text = if text.contains('@') || text.len() > MAX_URL_BYTES { None } else { Some(text.into()) };
        Self { setting: setting.into(), text, form }
    }
}

pub fn server(setting: &str, text: &str) -> Result<Uri, UrlError> {
    let url = parse(text, &["https", "http"]).filter(|url| url.authority().is_some_and(|a| !a.as_str().contains('@')));
    url.ok_or_else(|| UrlError::new(setting, text, "https://HOST:PORT"))
}

pub fn proxy(setting: &str, text: &str) -> Result<Uri, UrlError> {
    // Go ends the password at the last `@`, so any before that are part of it.
    let escaped = text.replacen('@', "%40", text.matches('@').count().saturating_sub(1));
    let url = parse(&escaped.replacen("socks5h://", "socks5://", 1), &["http", "https", "socks5"]);
    let url = url.and_then(|url| match (url.scheme_str()?, url.authority()?) {
        // The SOCKS connector would leave the password out, and take port 80.
        ("socks5", authority) if authority.as_str().contains('@') => None,
        ("socks5", authority) => {
            format!("socks5://{}:{}", authority.host(), url.port_u16().unwrap_or(1080)).parse().ok()
        }
        _ => Some(url),
    });
    url.ok_or_else(|| UrlError::new(setting, text, "http[s]://[USER:PASSWORD@]HOST:PORT or socks5://HOST:PORT"))
}

/// The first scheme is the default.
fn parse(text: &str, schemes: &[&str]) -> Option<Uri> {
    let (scheme, rest) = text.trim().split_once("://").unwrap_or((schemes[0], text.trim()));
    let scheme = schemes.iter().find(|known| known.eq_ignore_ascii_case(scheme))?;
    let url: Uri = format!("{scheme}://{rest}").parse().ok()?;
    // `Uri` takes a port that is no number for an absent one.
    let port = url.authority()?.as_str().rsplit('@').next()?.strip_prefix(url.host()?)?;
    let is_usable = !host(&url).is_empty() && (matches!(port, "" | ":") || url.port_u16().is_some_and(|port| port > 0));
    if is_usable && text.len() <= MAX_URL_BYTES { Some(url) } else { None }
}

fn host(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

/// Picks the proxy as Go's `http.ProxyFromEnvironment` does.
///
/// kube compares `NO_PROXY` with the proxy's own address, and fails on `a,b,`. hyper-util's matcher knows no ports and
/// no `*.domain`, and its `*` leaves out IP addresses.
pub fn proxy_for(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Uri>, UrlError> {
    let lookup = |name: &str| {
        let mut names = [name.to_owned(), name.to_lowercase()].into_iter();
        names.find_map(|name| variable(&name).filter(|value| !value.is_empty()).map(|value| (name, value)))
    };
    let (name, default_port) =
        if server.scheme_str() == Some("http") { ("HTTP_PROXY", 80) } else { ("HTTPS_PROXY", 443) };
    let host = host(server).to_lowercase();
    let port = server.port_u16().unwrap_or(default_port);
    let exempt = format!("127.0.0.0/8,::1,{}", lookup("NO_PROXY").unwrap_or_default().1.to_lowercase());
    if host == "localhost" || exempt.split(',').any(|entry| covers(entry.trim(), &host, port)) {
        return Ok(None);
    }
    lookup(name).map(|(name, value)| proxy(&name, &value)).transpose()
}

/// Whether one entry of `NO_PROXY` applies. Names are not resolved.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    let ip = |text: &str| text.trim_matches(['[', ']']).parse().ok().map(|ip: IpAddr| ip.to_canonical());
    if let Ok(net) = entry.parse::<IpNet>() {
        return ip(host).is_some_and(|ip| net.contains(&ip));
    }
    let name = match entry.rsplit_once(':') {
        // The colons of an IPv6 address start no port.
        Some(_) if ip(entry).is_some() => entry,
        Some((name, only)) if only.is_empty() || only.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    match (ip(host), name.strip_prefix("*.").or(name.strip_prefix('.'))) {
        (Some(host), _) => ip(name) == Some(host),
        (None, Some(domain)) => host.ends_with(&format!(".{domain}")),
        (None, None) => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &[(&str, &str)]) -> Result<Option<String>, UrlError> {
        let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Ok(proxy_for(&server("server", url)?, variable)?.map(|url| url.to_string()))
    }

    #[test]
    fn a_server_is_completed_or_refused() {
        for (text, url) in [
            ("api:6443", "https://api:6443/"),
            (" api\n", "https://api/"),
            ("[fd00::1]:6443/k8s", "https://[fd00::1]:6443/k8s"),
            ("HTTP://api:8080", "http://api:8080/"),
        ] {
            assert_eq!(server("server", text).unwrap().to_string(), url);
        }
        let long = format!("api/{}", "a".repeat(65_500));
        for text in ["", "/api", "https://", ":6443", "[]", "api:65536", "api:x", "fd00::1", "a b", "ftp://api", &long]
        {
            assert!(server("server", text).is_err_and(|error| error.to_string().starts_with("server ")), "{text}");
        }
        assert!(!server("server", "https://me:secret@api").unwrap_err().to_string().contains("secret"));
    }

    #[test]
    fn a_proxy_is_completed_or_refused() {
        for (text, url) in [
            ("gate:3128", "http://gate:3128/"),
            ("https://me:p@ss@gate", "https://me:p%40ss@gate/"),
            ("socks5h://gate", "socks5://gate:1080/"),
        ] {
            assert_eq!(proxy("proxy-url", text).unwrap().to_string(), url);
        }
        for text in ["ftp://gate", "me:secret@gate:x", "socks5://me:secret@gate"] {
            assert!(proxy("proxy-url", text).is_err_and(|error| !error.to_string().contains("secret")), "{text}");
        }
    }

    #[test]
    fn the_scheme_picks_the_variable() {
        let all = [("HTTPS_PROXY", "a"), ("https_proxy", "b"), ("HTTP_PROXY", ""), ("http_proxy", "c")];
        assert_eq!(chosen("api", &all), Ok(Some("http://a/".into())));
        assert_eq!(chosen("http://api", &all), Ok(Some("http://c/".into())));
        assert_eq!(chosen("api", &[("HTTP_PROXY", "a"), ("ALL_PROXY", "b")]), Ok(None));
        assert!(chosen("api", &[("https_proxy", "a b")]).unwrap_err().to_string().starts_with("https_proxy "));
        assert_eq!(chosen("api", &[("https_proxy", "a b"), ("no_proxy", "api")]), Ok(None));
    }

    #[test]
    fn no_proxy_is_read_as_in_go() {
        for (list, direct, proxied) in [
            ("", "localhost 127.0.0.2:6443 [::1] [::ffff:127.0.0.1]", "api api. 10.0.0.1"),
            ("a, * ,", "api 10.0.0.1 [fd00::1]", ""),
            ("Corp.test", "corp.test API.corp.test:6443", "mycorp.test corp.test.org"),
            (".corp.test,*.lab.test", "api.corp.test api.lab.test", "corp.test lab.test"),
            ("api:443,10.0.0.1:6443,[fd00::1]:6443", "api 10.0.0.1:6443 [fd00::1]:6443", "api:1 10.0.0.1 [fd00::1]"),
            ("10.0.0.1,fd00:0::1,0.2", "10.0.0.1:6443 [fd00::1]:6443", "10.0.0.2 [fd00::2]"),
            ("10.0.0.1/8,,http://x/,fd00::/64", "10.9.9.9 [fd00::9]", "11.0.0.1 [fd01::1] x"),
        ] {
            for (urls, wanted) in [(direct, false), (proxied, true)] {
                for url in urls.split_whitespace() {
                    let proxy = chosen(url, &[("HTTPS_PROXY", "gate"), ("NO_PROXY", list)]).unwrap();
                    assert_eq!(proxy.is_some(), wanted, "{url} with {list}");
                }
            }
        }
    }
}
