"""Turn a web crawl into a training corpus: extract text, filter by quality, and remove exact and near duplicates.

zmr submit zmr.examples.training_data --param crawl=crawl/ --param output=dataset/

It writes Parquet to `dataset/corpus`, and the rejected documents, each with its reason, to `dataset/rejected`.
"""

import hashlib
from collections.abc import Iterator

import zmr
from zmr.examples.near_duplicates import compute_signature
from zmr.examples.reverse_links import parse_html

type Document = dict[str, str]

BOILERPLATE_TAGS = ["script", "style", "template", "noscript", "nav", "aside", "footer"]
BLOCK_SELECTOR = "p, div, br, li, dt, dd, td, th, h1, h2, h3, h4, h5, h6, pre, blockquote, section, article"
MIN_WORD_COUNT, MAX_WORD_COUNT = 50, 100_000
MIN_ALPHABETIC_FRACTION, MIN_DISTINCT_FRACTION = 0.8, 0.1
BAND_COUNT = 16
"""Two texts share a band with a probability of 95% at a Jaccard similarity of 0.8, and of 6% at 0.5."""


def extract_documents(page: zmr.Response) -> Iterator[Document]:
    """Yield the visible text of an HTML page, with a line for each block. Its `id` is the digest of the text."""
    if page.status != 200 or page.media_type not in ("text/html", "application/xhtml+xml"):
        return
    tree = parse_html(page)
    tree.strip_tags(BOILERPLATE_TAGS)
    for element in tree.css(BLOCK_SELECTOR):
        # An HTML parser removes NUL from the text, so it can delimit blocks.
        element.insert_before("\0")
        element.insert_after("\0")
    blocks = tree.body.text().split("\0") if tree.body else []
    text = "\n".join(" ".join(words) for words in map(str.split, blocks) if words)
    yield {"id": hashlib.sha256(text.encode()).hexdigest(), "url": page.url, "text": text}


def find_rejection(text: str) -> str:
    """Return the reason to reject `text`, or an empty string. The rules assume that spaces separate words."""
    words = text.split()
    if len(words) < MIN_WORD_COUNT:
        return "too short"
    if len(words) > MAX_WORD_COUNT:
        return "too long"
    if sum(any(map(str.isalpha, word)) for word in words) < MIN_ALPHABETIC_FRACTION * len(words):
        return "not prose"
    if len(set(words)) < MIN_DISTINCT_FRACTION * min(len(words), 1000):  # Vocabulary grows slower than length.
        return "repetitive"
    return ""


def emit_bands(document: Document) -> Iterator[tuple[tuple[int, bytes], tuple[str, str]]]:
    """Yield the document's URL and id under each band of its MinHash signature."""
    signature = compute_signature(document["text"].casefold().split())
    for band_index, band in enumerate(signature.reshape(BAND_COUNT, -1)):
        yield (band_index, band.tobytes()), (document["url"], document["id"])


def job(crawl: str, output: str) -> list[zmr.Sink]:
    """Return the two outputs for the WARC files at `crawl`."""
    documents = zmr.read_warc(crawl).flat_map(extract_documents)
    checked = documents.key_by(lambda document: find_rejection(document["text"]))
    rejected = checked.filter(lambda pair: pair[0]).map(lambda pair: pair[1] | {"rejection": pair[0]})
    accepted = checked.filter(lambda pair: not pair[0]).values()

    unique = accepted.distinct(key=lambda document: document["id"])
    # Of the documents that share a band, all but the one with the least URL are near duplicates.
    buckets = unique.flat_map(emit_bands).group_by_key(sort_values=True).values()
    near_duplicates = buckets.flat_map(lambda bucket: ((document_id, None) for _, document_id in bucket[1:]))
    corpus = unique.key_by(lambda document: document["id"]).join(near_duplicates, how="anti").values()

    return [
        corpus.write_parquet(f"{output}/corpus", lazy=True),
        rejected.write_jsonl(f"{output}/rejected", lazy=True),
    ]
