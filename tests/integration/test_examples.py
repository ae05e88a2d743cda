"""The jobs in `zmr.examples`."""

import json
import random
import re
import subprocess
import sys
from collections import Counter, defaultdict
from html.parser import HTMLParser
from itertools import combinations, pairwise
from urllib.parse import urldefrag, urljoin, urlsplit

import pytest
from warcio import ArchiveIterator

import zmr
from zmr.examples import (
    connected_components,
    demo_crawl,
    grep,
    inverted_index,
    join,
    near_duplicates,
    pagerank,
    reverse_links,
    sort,
    training_data,
    url_counts,
    visits,
    word_count,
)


@pytest.fixture
def job_runner(tmp_path):
    """A function that runs a job sequentially and returns its output records."""

    def run_job(job, inputs, **options):
        zmr.run(job, input=inputs, output=tmp_path / "output", sequential=True, **options)
        return list(zmr.read(tmp_path / "output"))

    return run_job


def test_word_count_sums_occurrences():
    assert zmr.evaluate(word_count.job, ["to be or", "", "not to be"]) == [("be", 2), ("not", 1), ("or", 1), ("to", 2)]


class AnchorParser(HTMLParser):
    """Collects the `href` of each anchor, independently of the example's parser."""

    def __init__(self, html):
        super().__init__()
        self.hrefs = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        if tag == "a" and "href" in dict(attrs):
            self.hrefs.append(dict(attrs)["href"] or "")


def test_reverse_links_matches_independent_parser(samples, job_runner):
    expected = defaultdict(set)
    for path in (samples / "warc").iterdir():
        with path.open("rb") as file:
            for record in filter(lambda record: record.rec_type == "response", ArchiveIterator(file)):
                page = record.rec_headers["WARC-Target-URI"]
                for href in AnchorParser(record.content_stream().read().decode()).hrefs:
                    target = urldefrag(urljoin(page, href.strip())).url
                    if urlsplit(target).scheme in ("http", "https"):
                        expected[target].add(page)
    assert len(expected) > 100
    actual = dict(job_runner("zmr.examples.reverse_links", samples / "warc"))
    assert actual == {url: sorted(sources) for url, sources in expected.items()}


def test_reverse_links_resolves_links_and_charset_like_a_browser():
    html = """<base href="/docs/"><a href=" é.html#top ">x</a><A HREF=//b.example/?a&amp;b><a href="mailto:a@b">
        <a href="http://[bad"><!-- <a href="comment"> --><script>"<a href='script'>"</script><a name="top">"""
    page = zmr.Response(
        "http://a.example/x/y", 200, {"content-type": "text/html; charset=latin-1"}, html.encode("latin-1")
    )
    records = zmr.evaluate(reverse_links.job, [page, page._replace(url="http://gone.example/", status=404)])
    assert records == [("http://a.example/docs/é.html", [page.url]), ("http://b.example/?a&b", [page.url])]


def test_reverse_links_finds_every_link_of_the_demo_crawl(tmp_path, job_runner):
    links = demo_crawl.make_crawl(tmp_path / "crawl", pages_per_site=10)
    records = job_runner(reverse_links.job, tmp_path / "crawl", reducers=3)
    assert sorted((source, target) for target, sources in records for source in sources) == sorted(links)


def test_example_accepts_command_line_parameters(tmp_path):
    (tmp_path / "log").write_text("ok\nERROR\n")
    options = ["--param", "pattern=error", "--param", "ignore_case=true", "--input", "log", "--output", "matches"]
    subprocess.run([sys.executable, "-m", "zmr", "submit", "zmr.examples.grep", *options], cwd=tmp_path, check=True)
    assert (tmp_path / "matches/part-00000.txt").read_text() == "ERROR\n"


def test_grep_selects_matching_lines(tmp_path, job_runner):
    (tmp_path / "log").write_text("ok\nError 2\nok\nerror 1\n")
    assert job_runner(grep.job("^error", ignore_case=True), tmp_path / "log") == ["Error 2", "error 1"]


def test_sort_orders_lines_across_partitions(tmp_path, job_runner):
    lines = [str(value) for value in random.Random(0).choices(range(500), k=2000)]
    (tmp_path / "lines").write_text("\n".join(lines))
    assert job_runner(sort.job, tmp_path / "lines", reducers=4, split_size=2000) == sorted(lines)


def test_inverted_index_counts_words_per_file(tmp_path, job_runner):
    first_path, second_path = tmp_path / "first.txt", tmp_path / "second.txt"
    first_path.write_text("Red fish,\nblue fish.")
    second_path.write_text("red")
    assert {entry["word"]: entry["files"] for entry in job_runner(inverted_index.job, [first_path, second_path])} == {
        "blue": {str(first_path): 1},
        "fish": {str(first_path): 2},
        "red": {str(first_path): 1, str(second_path): 1},
    }


def test_url_counts_sorts_by_descending_count():
    requests = ["GET /b?page=2", "POST /c", "GET /b", "GET /a"]
    log = [f'192.0.2.1 - - [10/Oct/2024:13:55:36 +0000] "{request} HTTP/1.1" 200 23 "-" "curl"' for request in requests]
    assert zmr.evaluate(url_counts.job, [*log, "noise"]) == [("/b", 2), ("/a", 1), ("/c", 1)]


def test_visits_are_split_at_gaps_longer_than_pause():
    rows = [("a", 500), ("b", 1), ("a", 0), ("a", 510), ("a", 60)]
    events = [{"user": user, "ts": timestamp} for user, timestamp in rows]
    assert zmr.evaluate(visits.job(pause=60), events) == [
        {"user": "a", "visits": 2, "events": 4},
        {"user": "b", "visits": 1, "events": 1},
    ]


def test_join_sums_orders_by_country(tmp_path, job_runner):
    (tmp_path / "users.csv").write_text("id,country\n1,NO\n2,PE\n3,NO\n4,FI\n")
    orders = [{"user": user, "cents": cents} for user, cents in [(1, 100), (3, 20), (2, 7), (1, 3), (9, 5000)]]
    (tmp_path / "orders.jsonl").write_text("\n".join(map(json.dumps, orders)))
    records = job_runner(join.job, [f"users={tmp_path}/users.csv", f"orders={tmp_path}/orders.jsonl"], reducers=1)
    assert records == [{"country": "NO", "cents": "123"}, {"country": "PE", "cents": "7"}]


@pytest.mark.parametrize(("graph", "iteration_count"), [("dir", 14), ("undir", 26)])
def test_pagerank_matches_reference_values(samples, tmp_path, graph, iteration_count):
    expected = dict(map(str.split, (samples / f"pagerank/{graph}-output").read_text().strip().splitlines()))
    ranks = zmr.read(pagerank.pagerank(samples / f"pagerank/{graph}-input", tmp_path, iteration_count))
    # The tolerance is the one that the reference data's benchmark specifies.
    assert {page: float(rank) for page, rank in ranks} == pytest.approx(
        {page: float(rank) for page, rank in expected.items()}, rel=1e-4
    )


def compute_expected_ranks(lines, round_count):
    pages = {name for line in lines for name in line.split()}
    edges = [(line.split()[0], target) for line in lines for target in line.split()[1:]]
    out_degrees = Counter(source for source, _ in edges)
    ranks = {page: 1 / len(pages) for page in pages}
    for _ in range(round_count):
        dangling_rank = sum(ranks[page] for page in pages if not out_degrees[page])
        inbound_ranks = dict.fromkeys(pages, 0)
        for source, target in edges:
            inbound_ranks[target] += ranks[source] / out_degrees[source]
        ranks = {page: (0.15 + 0.85 * dangling_rank) / len(pages) + 0.85 * inbound_ranks[page] for page in pages}
    return ranks


@pytest.mark.parametrize(
    ("lines", "round_count"),
    [
        (["a b c", "", "b c c", "isolated", "a target", "source a", "c c a"], 3),
        (["a b"], 0),
        (["a", "b"], 1),
        ([], 1),
    ],
)
def test_pagerank_handles_dangling_pages_and_repeated_links(lines, round_count):
    with zmr.Cluster(slots=1):
        ranks = pagerank.compute_ranks(zmr.from_items(lines), round_count).collect()
    assert dict(ranks) == pytest.approx(compute_expected_ranks(lines, round_count))


def test_connected_components_match_merged_sets(tmp_path):
    rng = random.Random(0)
    lines = [" ".join(f"n{rng.randrange(150)}" for _ in range(rng.randrange(4))) for _ in range(80)]
    lines += ["z5 z4", "z3 z4", "z3 z2", "z1 z2"]
    components = []
    for nodes in filter(None, (set(line.split()) for line in lines)):
        merged = nodes.union(*(component for component in components if component & nodes))
        components = [component for component in components if not component & nodes] + [merged]
    (tmp_path / "graph").write_text("\n".join(lines))

    subprocess.run([sys.executable, "-m", connected_components.__name__, "graph", "labels"], cwd=tmp_path, check=True)

    expected = sorted((node, min(component)) for component in components for node in component)
    assert sorted(map(tuple, zmr.read(tmp_path / "labels"))) == expected


def test_training_data_matches_exact_similarity_on_the_demo_crawl(tmp_path):
    demo_crawl.make_crawl(tmp_path / "crawl", pages_per_site=15)
    expected_rejections, url_by_text = {}, {}
    for path in sorted((tmp_path / "crawl").iterdir()):
        with path.open("rb") as file:
            for record in ArchiveIterator(file):
                url = record.rec_headers["WARC-Target-URI"]
                text = re.search("<p>(.*)</p>", record.content_stream().read().decode())[1]
                if len(text.split()) < 50:
                    expected_rejections[url] = "too short"
                elif len(set(text.split())) <= 5:
                    expected_rejections[url] = "repetitive"
                else:
                    url_by_text.setdefault(text, url)
    word_pairs = {url: set(pairwise(text.split())) for text, url in url_by_text.items()}
    near_duplicate_urls = {
        max(left, right)
        for left, right in combinations(word_pairs, 2)
        if len(word_pairs[left] & word_pairs[right]) > 0.8 * len(word_pairs[left] | word_pairs[right])
    }
    assert near_duplicate_urls and len(url_by_text) + len(expected_rejections) < 15 * len(demo_crawl.SITES)

    command = ["submit", training_data.__name__, "--param", "crawl=crawl", "--param", "output=dataset"]
    subprocess.run([sys.executable, "-m", "zmr", *command], cwd=tmp_path, check=True)

    corpus = sorted((row["text"], row["url"]) for row in zmr.read(tmp_path / "dataset/corpus"))
    assert corpus == sorted((text, url) for text, url in url_by_text.items() if url not in near_duplicate_urls)
    assert {row["url"]: row["rejection"] for row in zmr.read(tmp_path / "dataset/rejected")} == expected_rejections


@pytest.mark.parametrize(
    ("html", "expected_text", "expected_rejection"),
    [
        ("<nav>menu</nav><h1>A</h1>b<p><b>C</b>d \n e<br>f<script>g</script>", "A\nb\nCd e\nf", "too short"),
        ("<frameset></frameset>", "", "too short"),
        ("1 " * 60, " ".join("1" * 60), "not prose"),
    ],
)
def test_training_data_extracts_visible_text(html, expected_text, expected_rejection):
    page = zmr.Response("http://a.example/", 200, {"content-type": "text/html"}, html.encode())
    [document] = training_data.extract_documents(page)
    assert (document["text"], training_data.find_rejection(document["text"])) == (expected_text, expected_rejection)
    assert list(training_data.extract_documents(page._replace(status=404))) == []


def test_near_duplicates_finds_only_similar_pairs():
    rng = random.Random(0)
    texts = [[f"w{rng.randrange(5000)}" for _ in range(200)] for _ in range(20)]
    texts += [[*texts[3][:100], "changed", *texts[3][101:]], texts[7], texts[9][:100] + texts[10][:100], []]
    documents = [{"id": index, "text": " ".join(words)} for index, words in enumerate(texts)]
    records = dict(zmr.evaluate(near_duplicates.job(), documents))
    assert records == {(3, 20): pytest.approx(0.97, abs=0.05), (7, 21): 1.0}
