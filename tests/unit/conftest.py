"""The store fixtures, for the storage, commit and planner tests."""

from tests.support.store_fixtures import (
    azure_root,
    create_azure_container,
    gcs,
    gcs_root,
    hdfs,
    hdfs_root,
    local_root,
    root,
    s3_client,
    s3_root,
    seaweed,
    seaweed_root,
)

__all__ = [
    "azure_root",
    "create_azure_container",
    "gcs",
    "gcs_root",
    "hdfs",
    "hdfs_root",
    "local_root",
    "root",
    "s3_client",
    "s3_root",
    "seaweed",
    "seaweed_root",
]
