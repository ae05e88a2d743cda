"""Reverse the web's link graph: for each URL, the pages that link to it.

zmr submit zmr.examples.reverse_links --input crawl/ --output links/
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import urljoin

import zmr
from zmr.errors import make_missing_extra_error

try:
    from selectolax.lexbor import LexborHTMLParser
except ImportError:
    raise make_missing_extra_error("Parsing HTML", "web") from None


def extract_links(page: zmr.Response) -> Iterator[tuple[str, str]]:
    """Yield the target URL and the source URL of each link in an HTML page."""
    if page.status != 200 or page.media_type not in ("text/html", "application/xhtml+xml"):
        return
    zmr.count("pages")
    document = parse_html(page)
    base_element = document.css_first("base[href]")
    base_url = (base_element and resolve_link(page.url, base_element.attributes["href"])) or page.url
    for anchor in document.css("a[href]"):
        if target := resolve_link(base_url, anchor.attributes.get("href")):
            yield target, page.url


def list_sources(target: str, source_urls: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield `target` with its distinct source URLs, sorted."""
    yield target, sorted(set(source_urls))


def parse_html(page: zmr.Response) -> LexborHTMLParser:
    """Parse the body. As in a browser, the charset in the HTTP headers overrides the one in the document."""
    if page.charset:
        with suppress(LookupError, UnicodeError):
            return LexborHTMLParser(page.body.decode(page.charset, "replace"))
    return LexborHTMLParser(page.body, encoding=True)


def resolve_link(base_url: str, href: str | None) -> str | None:
    """Return `href` as an absolute HTTP or HTTPS URL without a fragment, or None if it is not one."""
    try:
        url = urljoin(base_url, (href or "").strip()).partition("#")[0]
    except ValueError:
        zmr.count("malformed links")
        return None
    return url if url.lower().startswith(("http://", "https://")) else None


job = zmr.Job(read="warc", map=extract_links, reduce=list_sources)
