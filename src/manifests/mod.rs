//! Reads Kubernetes objects from YAML and JSON, handwritten or as `kubectl` and `helm` print them.

mod conversion;
mod defaults;
mod document;
mod loader;
mod replicas;
mod yaml;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

pub use conversion::Converter;
pub use document::Document;
use document::JsonSource;
pub use loader::{Loader, ManifestOrigin};
pub use replicas::list_pod_workloads;

/// Large enough for `kubectl get pods -o json` on the largest clusters that Kubernetes supports.
const MAX_FILE_BYTES: u64 = 2 << 30;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {file}")]
    Unreadable { file: String, source: io::Error },
    #[error("{file} is larger than the limit of {} GiB", MAX_FILE_BYTES >> 30)]
    TooLarge { file: String },
    #[error("{directory} holds no .yaml, .yml or .json file")]
    EmptyDirectory { directory: String },
    #[error("{file}:{line}: {cause}")]
    Invalid { file: String, line: usize, cause: String },
}

/// A callback for each object that is read.
pub trait DocumentVisitor: FnMut(&Document) -> Result<(), Error> {}

impl<F: FnMut(&Document) -> Result<(), Error>> DocumentVisitor for F {}

/// Visits every object in the files and directories of `paths`, in order. `-` is standard input.
pub fn read_paths(paths: &[PathBuf], mut visit: impl FnMut(&Document) -> Result<(), Error>) -> Result<(), Error> {
    for path in paths {
        if path.as_os_str() == "-" {
            let name = "standard input";
            read_bytes(name, &read_limited(name, io::stdin(), 0)?, false, &mut visit)?;
        } else if path.is_dir() {
            let files = list_manifest_files(path)?;
            if files.is_empty() {
                return Err(Error::EmptyDirectory { directory: path.display().to_string() });
            }
            files.iter().try_for_each(|file| read_file(file, true, &mut visit))?;
        } else {
            read_file(path, false, &mut visit)?;
        }
    }
    Ok(())
}

/// Visits every object in `text`. `name` is the file name in errors.
pub fn read_text(name: &str, text: &str, mut visit: impl FnMut(&Document) -> Result<(), Error>) -> Result<(), Error> {
    read_bytes(name, text.as_bytes(), false, &mut visit)
}

/// Visits one object as an API server sends it, which in a list does not state its type.
pub fn read_object(api_version: &str, kind: &str, json: &str, mut visit: impl DocumentVisitor) -> Result<(), Error> {
    visit(&JsonSource { file: "", json, first_line: 1, is_from_directory: false }.into_document(api_version, kind))
}

/// Reads the file at `path` as text. Fails if it exceeds `MAX_FILE_BYTES`.
pub fn read_file_text(path: &Path) -> Result<String, Error> {
    Ok(encoding_rs::UTF_8.decode(&read_file_bytes(path)?).0.into_owned())
}

fn read_file(path: &Path, is_from_directory: bool, visit: &mut dyn DocumentVisitor) -> Result<(), Error> {
    read_bytes(&path.display().to_string(), &read_file_bytes(path)?, is_from_directory, visit)
}

fn read_file_bytes(path: &Path) -> Result<Vec<u8>, Error> {
    let name = path.display().to_string();
    let file = File::open(path).map_err(map_read_error(&name))?;
    let size = file.metadata().map_err(map_read_error(&name))?.len();
    read_limited(&name, file, size)
}

fn read_limited(name: &str, source: impl Read, expected_size: u64) -> Result<Vec<u8>, Error> {
    let check_size = |size| if size > MAX_FILE_BYTES { Err(Error::TooLarge { file: name.into() }) } else { Ok(()) };
    check_size(expected_size)?;
    let mut bytes = Vec::with_capacity(expected_size as usize);
    source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(map_read_error(name))?;
    check_size(bytes.len() as u64)?;
    Ok(bytes)
}

fn read_bytes(file: &str, bytes: &[u8], is_from_directory: bool, visit: &mut dyn DocumentVisitor) -> Result<(), Error> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if is_json(&text) {
        return JsonSource { file, json: &text, first_line: 1, is_from_directory }.visit_documents(visit);
    }
    yaml::parse_documents(file, &text).try_for_each(|document| {
        let document = document?;
        JsonSource { file, json: &document.json, first_line: document.first_line, is_from_directory }
            .visit_documents(visit)
    })
}

/// YAML can open with a bracket too, but then its first key is seldom quoted.
fn is_json(text: &str) -> bool {
    let inside = text.trim_start_matches(|c: char| c == '[' || c.is_ascii_whitespace());
    inside.strip_prefix('{').is_some_and(|members| members.trim_start().starts_with('"'))
}

/// Sorted, so that the order is deterministic. Hidden entries and symlinks to directories are skipped.
fn list_manifest_files(directory: &Path) -> Result<Vec<PathBuf>, Error> {
    let name = directory.display().to_string();
    let mut entries: Vec<_> = fs::read_dir(directory).and_then(Iterator::collect).map_err(map_read_error(&name))?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let path = entry.path();
        let extension = path.extension().unwrap_or_default();
        if entry.file_type().map_err(map_read_error(&name))?.is_dir() {
            files.extend(list_manifest_files(&path)?);
        } else if ["yaml", "yml", "json"].iter().any(|known| extension.eq_ignore_ascii_case(known)) {
            files.push(path);
        }
    }
    Ok(files)
}

fn map_read_error(name: &str) -> impl Fn(io::Error) -> Error {
    move |source| Error::Unreadable { file: name.into(), source }
}

#[cfg(test)]
mod tests;
