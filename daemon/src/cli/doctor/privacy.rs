//! Takes the user's home and name out of paths, so that a report can be posted in public.

use std::env;

pub struct Privacy {
    home: Option<String>,
    names: Vec<String>,
}

impl Privacy {
    pub fn of_this_user() -> Self {
        let home = env::home_dir().map(|home| home.to_string_lossy().into_owned());
        let names = ["USER", "LOGNAME", "SUDO_USER"].iter().filter_map(|name| env::var(name).ok());
        Self::new(&home.unwrap_or_default(), names.collect())
    }

    pub fn new(home: &str, mut names: Vec<String>) -> Self {
        // Containers often make do with one of these as a home.
        let home = Some(home.trim_end_matches('/')).filter(|home| !["", "/tmp"].contains(home));
        names.extend(home.and_then(|home| home.rsplit('/').next()).map(str::to_owned));
        names.retain(|name| !name.is_empty());
        Self { home: home.map(str::to_owned), names }
    }

    pub fn hide(&self, text: &str) -> String {
        let text = match &self.home {
            Some(home) => replace_whole(text, home, "~"),
            None => text.to_owned(),
        };
        text.split_inclusive(' ').map(|word| self.hide_names(word)).collect()
    }

    /// Only below a path's top folder, so that a user called `dev` or `gpu` garbles nothing.
    fn hide_names(&self, word: &str) -> String {
        let Some((below_top, _)) = word.match_indices('/').nth(1) else { return word.to_owned() };
        let (top, rest) = word.split_at(below_top);
        let hide = |rest: String, name: &String| replace_whole(&rest, name, "$USER");
        top.to_owned() + &self.names.iter().fold(rest.to_owned(), hide)
    }
}

/// Passes over a match that is part of a longer word.
fn replace_whole(text: &str, secret: &str, mask: &str) -> String {
    let (mut hidden, mut copied) = (String::new(), 0);
    for (start, _) in text.match_indices(secret) {
        let (before, after) = (&text[..start], &text[start + secret.len()..]);
        if !before.ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric) {
            hidden.extend([&text[copied..start], mask]);
            copied = start + secret.len();
        }
    }
    hidden + &text[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_and_the_name_leave_every_path() {
        let privacy = Privacy::new("/home/ada/", vec![]);
        assert_eq!(
            privacy.hide("\"/home/ada/.cache\", /data/ada/lib, /tmp/of-ada and /home/adam"),
            "\"~/.cache\", /data/$USER/lib, /tmp/of-$USER and /home/adam"
        );
    }

    #[test]
    fn odd_homes_and_names_garble_nothing() {
        let text = "the dev group may open /dev/kfd and /tmp/x";
        for home in ["", "/", "/tmp"] {
            assert_eq!(Privacy::new(home, vec!["dev".into(), String::new()]).hide(text), text);
        }
    }
}
