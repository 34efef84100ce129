# Kustomize reads no file outside its own folder. The name gets a hash, so a change replaces the proxies.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: splitwire-proxy
    files: [haproxy.cfg]
