# From zmr's source directory: docker build --file configs/Dockerfile --tag zmr .
# Clients must run the same minor version of Python. cityhash, lz4 and orjson have no wheels for 3.15 yet.
FROM python:3.14-slim

COPY pyproject.toml README.md /src/
COPY zmr /src/zmr
# Add the packages that your jobs import.
RUN pip install --no-cache-dir "/src[web,s3,gcs,azure]" \
    && rm -r /src \
    && useradd --uid 10001 --user-group --create-home zmr

USER 10001:10001
WORKDIR /home/zmr
CMD ["zmr-worker"]
