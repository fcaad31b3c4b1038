//! Opens a page in Chromium, at any width, and runs a script in it.

use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::{Value, json};

use crate::{Report, json_after, skip};

pub(crate) const WIDE: u32 = 1200;
pub(crate) const NARROW: u32 = 400;

impl Report {
    /// What `script` adds to `seen`, with the helpers of `probe.js`; `None` without a browser.
    pub(crate) fn browse(&self, width: u32, flags: &[&str], script: &str) -> Option<Value> {
        let names = ["chromium", "chromium-browser"];
        let Some(browser) = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .flat_map(|folder| names.map(|name| folder.join(name)))
            .find(|path| path.is_file())
        else {
            let required = env::var("MILLPOND_REQUIRE").unwrap_or_default();
            assert!(!required.contains("browser"), "chromium is required, and not on PATH");
            skip("chromium is not on PATH");
            return None;
        };
        let listen = "<script>var errors = []; onerror = (e) => errors.push(e);</script></head>";
        let probe = include_str!("probe.js").replace("/* steps */", script);
        let inner = format!("{}<script>{probe}</script>", self.html.replacen("</head>", listen, 1));
        // A window cannot be as narrow as a phone, but a frame can.
        let inner = inner.replace('&', "&amp;").replace('"', "&quot;");
        let page = self.folder.path().join("probed.html");
        let frame = format!("<iframe width={width} height=700 srcdoc=\"{inner}\"></iframe>");
        fs::write(&page, format!("<meta charset=utf-8>{frame}")).unwrap();

        let mut command = Command::new(browser);
        command.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
        command.args(["--disable-background-networking", "--disable-component-update"]);
        command.args(["--disable-sync", "--hide-scrollbars", "--dump-dom"]).args(flags);
        command.arg(format!("--user-data-dir={}", self.folder.path().join("profile").display()));
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::uid(&page.metadata().unwrap()) == 0 {
            // We made that file, so we are root, for whom Chromium starts no other way.
            command.arg("--no-sandbox");
        }
        let run = command.arg(&page).stdin(Stdio::null()).output().unwrap();
        assert!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
        let seen = json_after(&String::from_utf8(run.stdout).unwrap(), "id=\"seen\">");
        assert_eq!((&seen["errors"], &seen["injected"]), (&json!([]), &json!(false)));
        assert_eq!(seen["width"], width, "the page is wider than its window");
        Some(seen)
    }

    /// The text of the page as it opens.
    pub(crate) fn text(&self) -> Option<String> {
        self.browse(WIDE, &[], "")?["text"].as_str().map(String::from)
    }
}
