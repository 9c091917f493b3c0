self-hosted-runner:
  labels: [gb200]
