# People log in through the site's identity provider. This form needs Kubernetes 1.30 or later.
apiVersion: kubexm.io/v1alpha1
kind: Cluster
metadata:
  name: oidc
spec:
  hosts:
    - {name: node1, address: 192.0.2.11, roles: [control-plane]}
    - {name: node2, address: 192.0.2.12, roles: [worker]}
  kubernetes:
    apiserverArgs:
      authentication-config: /etc/kubernetes/authentication.yaml
    files:
      - path: /etc/kubernetes/authentication.yaml
        # Or `source: authentication.yaml`, for a file beside this one.
        content:
          apiVersion: apiserver.config.k8s.io/v1beta1
          kind: AuthenticationConfiguration
          jwt:
            - issuer:
                url: https://login.example.org
                audiences: [kubernetes]
                # certificateAuthority: the provider's CA as PEM text, unless the hosts trust it
              claimMappings:
                username: {claim: sub, prefix: "oidc:"}
                groups: {claim: groups, prefix: "oidc:"}
