//! MIME multipart messages, as cloud-init and nodeadm read them.

use base64::prelude::{BASE64_STANDARD, Engine};
use mailparse::MailHeaderMap;

use super::Error;

pub(super) struct MimePart {
    /// Each ends in a line break.
    headers: String,
    body: String,
}

impl MimePart {
    pub fn from_text(content_type: &str, body: String) -> Self {
        Self { headers: format!("Content-Type: {content_type}\n"), body }
    }

    pub fn from_script(body: String) -> Self {
        let charset = if body.is_ascii() { "us-ascii" } else { "utf-8" };
        Self::from_text(&format!("text/x-shellscript; charset=\"{charset}\""), body)
    }
}

pub(super) fn is_message(text: &str) -> bool {
    let name = text.split(':').next().unwrap_or_default();
    name.eq_ignore_ascii_case("MIME-Version") || name.eq_ignore_ascii_case("Content-Type")
}

/// The message's parts, decoded. Nested multiparts are flattened.
pub(super) fn parse_parts(text: &str) -> Result<Vec<MimePart>, Error> {
    let malformed = |cause| Error::malformed("MIME", cause);
    // The parser recurses into nested parts, so reject input that can never fit before parsing it.
    if text.len() > 2 * super::SIZE_LIMIT {
        return Err(Error::TooLarge(text.len()));
    }
    let message = mailparse::parse_mail(text.as_bytes()).map_err(malformed)?;
    let mut parts = Vec::new();
    for leaf in message.parts().filter(|part| part.subparts.is_empty()) {
        if leaf.ctype.mimetype.starts_with("multipart/") {
            return Err(Error::malformed("MIME", "no part starts with the boundary that the header names"));
        }
        let kept = ["Content-Type", "Content-Disposition", "Merge-Type", "X-Merge-Type"];
        let header =
            |name| Some(format!("{name}: {}\n", leaf.headers.get_first_value(name)?.replace(['\r', '\n'], " ")));
        let headers: String = kept.into_iter().filter_map(header).collect();
        parts.push(match String::from_utf8(leaf.get_body_raw().map_err(malformed)?) {
            Ok(body) => MimePart { headers, body },
            Err(binary) => MimePart {
                headers: headers + "Content-Transfer-Encoding: base64\n",
                body: BASE64_STANDARD.encode(binary.as_bytes()),
            },
        });
    }
    Ok(parts)
}

/// The output is deterministic, and the boundary occurs in no part's body.
pub(super) fn format_message(parts: &[MimePart]) -> String {
    let is_unused = |boundary: &String| !parts.iter().any(|part| part.body.contains(&format!("--{boundary}")));
    let mut boundaries = std::iter::once("//".to_owned()).chain((1u32..).map(|n| format!("part-{n}-//")));
    let boundary = boundaries.find(is_unused).unwrap_or_default();
    let parts: String = parts.iter().map(|part| format!("--{boundary}\n{}\n{}\n", part.headers, part.body)).collect();
    format!("MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"{boundary}\"\n\n{parts}--{boundary}--\n")
}
