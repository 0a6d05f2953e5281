apiVersion: v2
name: dsv
description: Trains video diffusion transformers with dynamic sparse attention
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
