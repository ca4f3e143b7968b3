apiVersion: v1
kind: Namespace
metadata:
  name: monitoring
  labels: {team: ops}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: cart}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db, namespace: shop}
spec:
  template:
    metadata:
      labels: {app: db}
    spec:
      containers:
        - name: postgres
          ports:
            - {name: sql, containerPort: 5432}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: probe, namespace: monitoring}
spec:
  jobTemplate:
    spec:
      template:
        metadata:
          labels: {app: probe}
