apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db, namespace: shop}
spec:
  podSelector:
    matchLabels: {app: db}
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {team: ops}
      ports:
        - {port: 9100, endPort: 9199}
    - from:
        - podSelector:
            matchLabels: {app: cart}
      ports:
        - port: sql
  egress:
    - to:
        - ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}
