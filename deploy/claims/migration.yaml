# Three replicas, of which one migrates the database for each release while the others wait. It needs rbac.yaml, and
# an image with perkey in it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels: {app: shop}
  template:
    metadata:
      labels: {app: shop, release: "2.4.0"}
    spec:
      serviceAccountName: perkey
      initContainers:
        - name: migrate
          image: registry.example/shop:2.4.0
          command: [perkey, run, --once-for, $(RELEASE), shop/migrate, --, /app/migrate]
          env:
            - {name: PERKEY_STORE, value: "k8s://"}
            - name: RELEASE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['release']"}
      containers:
        - name: shop
          image: registry.example/shop:2.4.0
