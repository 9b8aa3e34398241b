# Helm 4 takes a plugin's name as its post-renderer. This one runs kubectl; see docs/claiming.md.
apiVersion: v1
type: postrenderer/v1
name: kubectl
version: 0.2.0
runtime: subprocess
runtimeConfig: {platformCommand: [{command: kubectl}]}
