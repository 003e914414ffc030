"""Makes the site from the repository's own pages, which MkDocs calls as it builds.

Each page keeps the path that it has in the repository, so one link works there and on the site.
"""

from pathlib import Path

import typer
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

from collector.cli.help import every_command, with_whole_help
from collector.cli.main import build

ROOT = Path(__file__).parents[2]
PAGES = ("*.md", "docs/**/*.md", "proto/*.md")
LINKED_FILES = (
    "docs/**/*.css",
    "docs/**/*.png",
    "docs/**/*.svg",
    "proto/*.json",
    "deploy/*.conf",
    "deploy/*.service",
    "deploy/*.y*ml",
    "deploy/Dockerfile",
    "docker-compose.yml",
    "examples/**/*.py",
)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    ours = [
        File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls)
        for pattern in (*PAGES, *LINKED_FILES)
        for path in sorted(ROOT.glob(pattern))
    ]
    return Files([*of_the_theme, *ours])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    return markdown + _commands() if page.file.src_uri == "docs/commands.md" else markdown


def _commands() -> str:
    """A section for each command, with what its `--help` prints."""
    sections = []
    for path, command in every_command(with_whole_help(build())):
        context = typer.Context(command, info_name=path, terminal_width=80)
        level = "#" * max(2, len(path.split()))
        sections.append(f"\n{level} {path}\n\n```text\n{command.get_help(context)}\n```\n")
    return "".join(sections)
