# One image for every role. In the repository root, run:
#   docker build -f deploy/Dockerfile -t perdure .
FROM python:3.15-slim AS build
WORKDIR /source
COPY README.md constraints.txt pyproject.toml ./
COPY perdure perdure
RUN pip install --no-cache-dir --prefix /install --constraint constraints.txt ".[all]"

FROM python:3.15-slim
COPY --from=build /install /usr/local
# A new volume that is mounted on /archive gets the owner of this directory.
RUN useradd --uid 10001 --user-group --create-home perdure \
    && install --directory --owner perdure --group perdure --mode 700 /archive
USER 10001:10001
ENV PYTHONUNBUFFERED=1
WORKDIR /app
# The default app. Add your own in an image that starts with `FROM perdure`.
COPY examples/order example
ENTRYPOINT ["perdure"]
CMD ["--help"]
