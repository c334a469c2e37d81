# A Weave Net image in which perkey-reclaimer is kube-utils. README.md says how to build it.
ARG WEAVE_IMAGE=weaveworks/weave-kube:2.8.1
FROM ${WEAVE_IMAGE}
COPY perkey-reclaimer /home/weave/kube-utils
# Fails the build if the program cannot run in this image.
RUN ["/home/weave/kube-utils", "-h"]
