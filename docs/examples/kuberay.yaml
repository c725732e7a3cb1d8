# Checked against the published schemas, but not run on a Kubernetes cluster.
#
# It needs the KubeRay operator, an image with rayscreen installed, a volume claim `rayscreen-runs`
# that holds data.csv, and a token:
#
#   kubectl create secret generic ray-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f kuberay.yaml
#   kubectl exec "$(kubectl get pod -l ray.io/cluster=rayscreen,ray.io/node-type=head -o name)" -- \
#     ray job submit --no-wait -- rayscreen tune /runs/data.csv --trials 2000 --out /runs/first
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rayscreen
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # The head runs the driver and the solution store, and no trials.
    template:
      spec:
        containers:
          - name: head
            image: &image YOUR-IMAGE
            # KubeRay runs this before Ray. Without the file, Ray asks cloud metadata addresses
            # where it runs.
            command: ["echo '{}' > ~/ray_bootstrap_config.yaml"]
            env: &env
              - { name: RAY_AUTH_MODE, value: token }
              - name: RAY_AUTH_TOKEN
                valueFrom: { secretKeyRef: { name: ray-token, key: token } }
              - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
              - { name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9/" }
            resources:
              limits: { cpu: 2, memory: 8Gi }
            volumeMounts:
              - { name: runs, mountPath: /runs }
        volumes: # Only the head needs the data and the run folder.
          - name: runs
            persistentVolumeClaim: { claimName: rayscreen-runs }
  workerGroupSpecs:
    - groupName: workers
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: *image
              env: *env
              resources:
                limits: { cpu: 8, memory: 16Gi }
