"""A MkDocs hook that gives the site the repository's layout, so that one relative link works in both."""

from pathlib import Path

from mkdocs.structure.files import File, Files

PROJECT = Path(__file__).resolve().parents[1]
CONTENT = ["*.md", "docs/**/*.md", "docs/images/*", "tutorials/*.md", "tutorials/*.py"]


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(PROJECT).as_posix() for pattern in CONTENT for path in sorted(PROJECT.glob(pattern))]
    return Files(theme + [File(path, str(PROJECT), config.site_dir, config.use_directory_urls) for path in paths])
