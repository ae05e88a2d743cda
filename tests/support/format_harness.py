"""Runs readers and writers as tasks do, without the engine."""

from pathlib import Path

from zmr.formats import get_reader, get_writer
from zmr.model.stages import FileRange


def read_blocks(input_format, path, split_size=None, *, arrow=False, input_root=""):
    """Yield the blocks of the file at `path`, read in ranges of `split_size` bytes if it is splittable."""
    reader, file_size = get_reader(input_format), Path(path).stat().st_size
    range_bytes = split_size if split_size and reader.is_splittable(str(path)) else file_size or 1
    for start in range(0, file_size or 1, range_bytes):
        file_range = FileRange(str(path), start, min(start + range_bytes, file_size), file_size, "", str(input_root))
        yield from reader.read_blocks(file_range, arrow=arrow)


def read_records(input_format, path, split_size=None, *, input_root=""):
    """Return the records of the file at `path`, and assert that it has no decode errors."""
    records = []
    for block in read_blocks(input_format, path, split_size, input_root=input_root):
        assert not block.decode_errors, block.decode_errors
        records += block.to_records()
    return records


def read_batches(input_format, path, split_size=None, *, input_root=""):
    """Read the file at `path` as Arrow batches, and return their rows as dicts."""
    blocks = read_blocks(input_format, path, split_size, arrow=True, input_root=input_root)
    return [row for block in blocks for row in block.to_batch().to_pylist()]


def read_records_and_errors(input_format, path, split_size=None):
    """Return the valid records of the file at `path`, and a message with a location for each decode error."""
    records, messages = [], []
    for block in read_blocks(input_format, path, split_size):
        records += [record for index, record in enumerate(block.to_records()) if index not in block.decode_errors]
        messages += [f"{block.describe_location(index)}: {error}" for index, error in block.decode_errors.items()]
    return records, messages


def list_split_sizes(path):
    """Return every split size from 1 byte to the size of the file at `path`."""
    return range(1, Path(path).stat().st_size + 1)


def save_file(directory, data, name="input"):
    """Write the text or bytes `data` to a file in `directory`, and return its path."""
    path = directory / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


class FakePart:
    """A `Part` that writes directly to `output_directory`."""

    def __init__(self, output_directory):
        self.output_directory = output_directory
        self.paths = []
        self.streams = []

    def create_file(self, extension, directory=""):
        """Open a part file, and assert that no other is open."""
        assert all(stream.closed for stream in self.streams), "two files are open concurrently"
        self.paths.append(self.output_directory / directory / f"part-00000{extension}")
        self.paths[-1].parent.mkdir(parents=True, exist_ok=True)
        self.streams.append(self.paths[-1].open("wb"))
        return self.streams[-1]


def write_part(output_format, output_directory, *record_groups, batches=()):
    """Write each of `record_groups` in a separate call, and then `batches`. Return the path of the first file."""
    part = FakePart(output_directory)
    sink = get_writer(output_format).open_sink(part)
    for records in record_groups:
        sink.write_records(iter(records))
    for batch in batches:
        sink.write_batch(batch)
    sink.close()
    assert all(stream.closed for stream in part.streams)
    return part.paths[0]
