name: release
on:
  push:
    tags: ["v*"]
permissions: {}
defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash
jobs:
  # The dependencies' scripts run only in this job, whose token cannot publish.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - name: Check the tag against the versions
        id: version
        env:
          TAG: ${{ github.ref_name }}
        run: |
          # An image's tag cannot hold the `+` of SemVer's build metadata.
          if [[ ! $TAG =~ ^v[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z.-]+)?$ ]]; then
            echo "::error::The tag must have the form v1.2.3 or v1.2.3-rc.1."
            exit 1
          fi
          check() {
            if [[ "v$2" != "$TAG" ]]; then
              echo "::error::The tag is $TAG, but $1 is '$2'. Make them agree, and tag again."
              exit 1
            fi
          }
          check "version in package.json" "$(jq --raw-output .version package.json)"
          for key in version appVersion; do
            check "$key in Chart.yaml" "$(sed -n "s/^$key: *//p" deploy/helm/nodealloc/Chart.yaml | tr -d "\"'")"
          done
          echo "version=${TAG#v}" >> "$GITHUB_OUTPUT"
      - uses: actions/setup-node@v4
        with:
          node-version: 24
      - run: npm ci
      - run: npm run lint
      - run: npm run typecheck
      - run: npm run test:unit
      - name: Pack the plugin
        run: |
          mkdir "$RUNNER_TEMP/plugin"
          npm pack --pack-destination "$RUNNER_TEMP/plugin"
          cd "$RUNNER_TEMP/plugin"
          sha256sum -- *.tgz > SHA256SUMS
      - uses: actions/upload-artifact@v4
        with:
          name: plugin
          path: ${{ runner.temp }}/plugin
          if-no-files-found: error
  registry:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: read
      packages: write
    env:
      REPOSITORY: ${{ github.repository }}
      VERSION: ${{ needs.build.outputs.version }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
      # The Dockerfile's last stage runs programs of the target's architecture.
      - uses: docker/setup-qemu-action@v3
        with:
          platforms: arm64
      - uses: docker/setup-buildx-action@v3
      - name: Name the image
        run: echo "IMAGE=ghcr.io/${REPOSITORY,,}" >> "$GITHUB_ENV"
      # The image's tag stays empty, which means the chart's appVersion.
      - name: Package the chart
        run: |
          cp -r deploy/helm/nodealloc "$RUNNER_TEMP/chart"
          cd "$RUNNER_TEMP"
          sed -i "s|^  repository: nodealloc\$|  repository: $IMAGE|" chart/values.yaml
          helm package chart
          helm template nodealloc "nodealloc-$VERSION.tgz" --kube-version 1.36.0 > rendered.yaml
          if ! grep -qF "image: \"$IMAGE:$VERSION\"" rendered.yaml; then
            echo "::error::The packaged chart does not run $IMAGE:$VERSION. See image in its values.yaml."
            exit 1
          fi
      - name: Log in
        env:
          ACTOR: ${{ github.actor }}
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$ACTOR" --password-stdin <<< "$TOKEN"
          helm registry login ghcr.io --username "$ACTOR" --password-stdin <<< "$TOKEN"
      - name: Push the image
        env:
          SOURCE: ${{ github.server_url }}/${{ github.repository }}
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --tag "$IMAGE:$VERSION" --push \
            --label "org.opencontainers.image.source=$SOURCE" --label "org.opencontainers.image.version=$VERSION" .
      - name: Push the chart
        run: helm push "$RUNNER_TEMP/nodealloc-$VERSION.tgz" "oci://$IMAGE/charts"
  release:
    needs: registry
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: plugin
      - name: Create the release
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.ref_name }}
        run: |
          flags=(--verify-tag --generate-notes)
          if [[ $TAG == *-* ]]; then flags+=(--prerelease); fi
          gh release create "$TAG" "${flags[@]}" ./*.tgz SHA256SUMS
