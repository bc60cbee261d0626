services:
  main:
    depends_on:
      vault:
        condition: service_healthy
  vault:
    image: task-base
    command: sh -c 'cat /proc/sys/kernel/random/uuid >/word; exec httpd -f -h /'
    healthcheck:
      test: [CMD, wget, -qO-, localhost/word]
      interval: 5s
      start_period: 5m
