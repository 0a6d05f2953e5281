apiVersion: v2
name: dsv
description: Trains video diffusion transformers with dynamic sparse attention
type: application
# This is the one place that states DSV's release. Helm can read it from nowhere else, so CMake, the
# wheel and the images take it from here, through scripts/version.
version: &release 0.3.0
appVersion: *release
kubeVersion: ">=1.27.0-0"
