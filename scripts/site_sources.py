"""A hook for MkDocs, which gives the site a page for each source file that the manual links to.

Links such as `../client-c/include/pillion.h` then work both in a checkout and on the site.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

LINK_UPWARDS = re.compile(r"(?<=\]\()\.\./[^)#\s]+(?=\))")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    docs = Path(config.docs_dir)
    sources: dict[str, Path] = {}

    def redirect(link: str, folder: Path) -> str:
        target = (folder / link).resolve()
        if target.is_relative_to(docs) or not target.is_file():
            # MkDocs checks it.
            return link
        uri = f"source/{target.relative_to(docs.parent)}.md"
        sources[uri] = target
        return os.path.relpath(docs / uri, folder)

    for page in files.documentation_pages():
        folder = (docs / page.src_uri).parent
        text = page.content_string
        for link in set(LINK_UPWARDS.findall(text)):
            text = text.replace(f"]({link})", f"]({redirect(link, folder)})")
        page.content_string = text

    for uri, source in sources.items():
        name, language = source.relative_to(docs.parent), source.suffix[1:]
        content = f"# {name}\n\n````{language}\n{source.read_text()}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, uri, content=content, inclusion=unlisted))
    return files
