# One GPU a replica, through NVIDIA's device plugin, with the image of Dockerfile.cuda11.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: splitwire-server, newTag: 0.1.0-cuda11}
patches:
  - target: {kind: Deployment, name: splitwire-server}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --runtime=mxnet}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--device=gpu:0"}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "3", memory: 10Gi, ephemeral-storage: 2Gi}
          limits: {memory: 10Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      # A surge would wait for ever in a cluster with no spare GPU.
      - {op: replace, path: /spec/strategy/rollingUpdate, value: {maxUnavailable: 1, maxSurge: 0}}
  # The CPU says little about a GPU's load. Without a metrics adapter this can scale up by CPU, and never down.
  - target: {kind: HorizontalPodAutoscaler, name: splitwire-server}
    patch: |
      - {op: replace, path: /spec/maxReplicas, value: 8}
      - op: add
        path: /spec/metrics/-
        value:
          type: Pods
          pods:
            metric: {name: splitwire_worker_utilisation}
            target: {type: AverageValue, averageValue: 700m}
