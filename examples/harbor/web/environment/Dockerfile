FROM task-base
COPY --chmod=755 start /
ENTRYPOINT ["/start"]
HEALTHCHECK CMD ["wget", "-qO-", "localhost"]
