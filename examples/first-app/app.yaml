# A page on a volume, behind an Ingress, that only the Ingress controller may call.
apiVersion: v1
kind: Namespace
metadata:
  name: notes
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notes, namespace: notes}
spec:
  serviceName: notes
  selector:
    matchLabels: {app: notes}
  template:
    metadata:
      labels: {app: notes}
    spec:
      terminationGracePeriodSeconds: 2
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: docker.io/library/busybox:1.37.0 # the bundle has it, for local-path
          command:
            - sh
            - -c
            - |
              [ -s /data/index.html ] || echo "first started on $(date)" >/data/index.html
              exec httpd -f -p 8080 -h /data
          ports: [{name: http, containerPort: 8080}]
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Mi}
---
apiVersion: v1
kind: Service
metadata: {name: notes, namespace: notes}
spec:
  selector: {app: notes}
  ports: [{name: http, port: 80, targetPort: http}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: notes, namespace: notes}
spec:
  rules:
    - host: notes.example
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: notes, port: {name: http}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-from-the-ingress, namespace: notes}
spec:
  podSelector: {}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: traefik}
