apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata: {name: golden}
spec:
  global: {skipPreflight: true}
  hosts:
    - {name: cp1, address: 192.0.2.11, roles: [control-plane]}
    - {name: w1, address: 192.0.2.12, roles: [worker]}
  system:
    preInstall:
      - {name: "Say it's <here>", bash: cat note.txt, role: worker, materials: [../inputs/note.txt]}
    postClusterInstall: ["true", "true"]
    postInstall: [{bash: "echo 'done'", role: master}]
  addons:
    - name: app
      namespace: extras
      sources:
        chart:
          path: ../inputs/note.txt
          valuesFile: ../inputs/note.txt
          values: [a.b=text, a.c=2, "users[0].name=it's"]
          wait: true
        yaml: {path: [../inputs/plain.yaml]}
    - {name: bare, sources: {chart: {path: ../inputs/note.txt}}}
    - {name: plain, sources: {yaml: {path: [../inputs/plain.yaml, ../inputs/plain.yaml]}}}
