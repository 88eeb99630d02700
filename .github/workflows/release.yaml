# A tag such as v0.1.0 publishes the image and the chart to the repository's own container registry.
name: release
on:
  push:
    tags: ["v*"]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: The tag, the package and the chart have one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fqx "version = \"$version\"" Cargo.toml
          grep -Fqx "version: $version" charts/dovetail/Chart.yaml
          grep -Fqx "appVersion: $version" charts/dovetail/Chart.yaml
      - run: rustup toolchain install 1.100 --component clippy,rustfmt && rustup default 1.100
      - uses: actions/setup-python@v6
      - run: bash .ci/run

  publish:
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v5
      - name: Push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          echo "IMAGE=$image" >>"$GITHUB_ENV"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx create --use
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$image:${GITHUB_REF_NAME#v}" --push .
      - name: Push the chart, with that image as its default
        run: |
          sed -i "s|^    repository: \"\"|    repository: $IMAGE|" charts/dovetail/values.yaml
          helm package charts/dovetail
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm push dovetail-*.tgz "oci://$IMAGE/charts"
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dovetail-*.tgz charts/cloudformation.yaml
