"""The stores for input and output: local disks, S3, Google Cloud Storage, Azure, SeaweedFS, HDFS and web servers."""

from zmr.storage.job_output import list_verified_parts, read_report
from zmr.storage.paths import get_store, make_absolute

__all__ = ["get_store", "list_verified_parts", "make_absolute", "read_report"]
