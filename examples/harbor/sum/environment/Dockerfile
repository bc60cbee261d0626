FROM task-base
RUN mkdir -m 775 /work && seq 100 >/work/numbers
ENV NUMBERS=/work/numbers
WORKDIR /work
USER 1001
