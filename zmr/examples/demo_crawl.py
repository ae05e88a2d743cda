"""Generate a small, deterministic synthetic crawl as input for `reverse_links` and `training_data`.

python -m zmr.examples.demo_crawl crawl/
"""

import gzip
import random
import sys
import uuid
from collections.abc import Iterator
from itertools import product
from pathlib import Path

SITES = ("atlas", "bakery", "chess", "garden", "harbour", "library", "observatory", "railway")
PAGES_PER_SITE = 250
VOCABULARY = list(map("".join, product("bdklmnrst", "aeiou", "bdklmnrst", "aeiou")))


def make_crawl(directory: Path, pages_per_site: int = PAGES_PER_SITE) -> set[tuple[str, str]]:
    """Write one WARC file per site to `directory`, and return the (source, target) URLs of all links."""
    rng, articles = random.Random(2004), generate_articles()
    links: set[tuple[str, str]] = set()
    directory.mkdir(parents=True, exist_ok=True)
    for site in SITES:
        records = []
        for page_index in range(pages_per_site):
            source_url = f"https://{site}.example/pages/{page_index}.html"
            html = f"<!doctype html><title>{site} {page_index}</title><nav><ul>"
            for _ in range(rng.randint(2, 12)):
                # Links are biased towards the same site and towards low page indexes.
                target_site = site if rng.random() < 0.6 else rng.choice(SITES)
                target_index = int(pages_per_site * rng.random() ** 3)
                target_url = f"https://{target_site}.example/pages/{target_index}.html"
                relative_urls = [f"{target_index}.html", f"../pages/{target_index}.html#top"]
                href = rng.choice([target_url, *relative_urls] if target_site == site else [target_url])
                html += f'<li><a href="{href}">{target_site} {target_index}</a>'
                links.add((source_url, target_url))
            html += f"</ul></nav><p>{' '.join(next(articles))}</p>"
            records.append(gzip.compress(build_response_record(source_url, html.encode()), mtime=0))
        (directory / f"{site}.warc.gz").write_bytes(b"".join(records))
    return links


def generate_articles() -> Iterator[list[str]]:
    """Yield the words of each page. About 40% of the pages are short, repetitive, or copies of an earlier one."""
    rng = random.Random(0)
    originals: list[list[str]] = []
    while True:
        words = rng.choices(VOCABULARY, k=rng.randint(150, 400))
        match rng.randrange(10):
            case 0:
                words = words[:10]
            case 1:
                words = words[:5] * 40
            case 2 if originals:
                words = rng.choice(originals)
            case 3 if originals:
                words = rng.choice(originals) + words[:2]
            case _:
                originals.append(words)
        yield words


def build_response_record(url: str, body: bytes, headers: str = "Content-Type: text/html; charset=utf-8") -> bytes:
    """Return a WARC record that contains an HTTP 200 response with `headers` and `body`."""
    response = f"HTTP/1.1 200 OK\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    warc_header = (
        "WARC/1.1\r\nWARC-Type: response\r\n"
        f"WARC-Record-ID: <{uuid.uuid5(uuid.NAMESPACE_URL, url).urn}>\r\n"
        f"WARC-Date: 2024-01-01T00:00:00Z\r\nWARC-Target-URI: {url}\r\n"
        f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(response)}\r\n\r\n"
    )
    return warc_header.encode() + response + b"\r\n\r\n"


if __name__ == "__main__":
    link_count = len(make_crawl(Path(sys.argv[1])))
    print(f"{len(SITES) * PAGES_PER_SITE:,} pages with {link_count:,} links in {sys.argv[1]}", file=sys.stderr)
