# Each stage but the first is an image that must behave the same under Docker and as a sandbox.

# Busybox, bash, the probe, and the folders /run, /shared and /tmp.
FROM tools AS root

FROM root AS users
COPY <<END /etc/passwd
root:x:0:0:root:/root:/bin/sh
app:x:1234:99::/home/app:/bin/sh
short:x:77:77::/var/short
# gone:x:5:5::/:/bin/sh
END
COPY <<END /etc/group
root:x:0:
wheel:x:10:root
staff:x:99:
extra:x:500:other,app
END

FROM users AS user-name
USER app

FROM users AS user-number
USER 1234

FROM users AS user-and-group
USER app:extra

FROM users AS user-with-numbered-group
USER app:4321

FROM users AS user-with-short-entry
USER short

FROM users AS user-unlisted
USER 1001

FROM root AS user-without-passwd
USER 1001:1002

FROM root AS no-configuration

FROM users AS variables
ENV EMPTY= SPACED="two  words" QUOTED='say "$so"' WIDE=naïve EQUALS=a=b dotted.name=1
ENV LANG=en_US.UTF-8 HOME=/elsewhere USER=nobody

FROM root AS own-path
COPY --chmod=755 <<END /opt/tools/cat
#!/bin/sh
exec /bin/cat -n "\$@"
END
ENV PATH=/opt/tools:/bin

FROM users AS workdir
USER app
WORKDIR /t/a folder
WORKDIR deeper

FROM root AS linked-workdir
RUN mkdir -p /t/real && ln -s real /t/link
WORKDIR /t/link

FROM users AS files
RUN mkdir -p /t/gone /t/replaced /t/sticky && cd /t && echo old | tee gone/a replaced/a file \
    && ln file hard && ln -s missing dangling && mkfifo fifo && mknod null c 1 3 \
    && cp /bin/busybox id && chmod 4755 id && chmod 1777 sticky && chown 70000:5 file
USER app

FROM files AS files-removed
USER root
RUN cd /t && rm -r gone replaced hard && mkdir replaced && echo new >replaced/b

FROM users AS run-folder
RUN mkdir -p /run/app && echo 1 >/run/app/pid && chown -R app /run/app
USER app

FROM users AS volumes
RUN mkdir -p /t/data && echo seed >/t/data/seed && chown -R app /t/data
VOLUME /t/data /t/missing
USER app

FROM root AS host-keys
COPY <<END /etc/ssh/ssh_host_rsa_key
baked in
END

FROM root AS cmd
CMD ["sh", "/probe"]

FROM users AS cmd-in-shell-form
USER app
ENV WORD=expanded
CMD echo $WORD; echo oops >&2; sh /probe; exit 3

FROM root AS entrypoint-and-cmd
ENTRYPOINT ["printf", "<%s>\n"]
CMD ["one", "two words", "", "$HOME"]

FROM entrypoint-and-cmd AS entrypoint-in-shell-form
ENTRYPOINT echo "$0" "$#"
CMD ["first", "second"]

FROM entrypoint-and-cmd AS entrypoint-cleared
ENTRYPOINT []
CMD ["echo", "alone"]

FROM root AS own-shell
SHELL ["/bin/bash", "-ec"]
CMD echo ${BASH_VERSION:+bash}; false; echo not reached

FROM users AS entrypoint-script
COPY --chmod=755 <<"END" /t/start
#!/bin/sh
export PREPARED=yes
exec "$@"
END
WORKDIR /t
USER app
ENTRYPOINT ["./start"]
CMD ["sh", "/probe"]

FROM root AS reads-stdin
CMD ["cat"]

FROM users AS healthy-server
USER app
EXPOSE 80 53/udp
LABEL team=tasks
HEALTHCHECK --interval=1s --timeout=1m --retries=100 CMD wget -qO- localhost/probe >/dev/null && id -un
CMD ["httpd", "-f", "-p", "80", "-h", "/"]

FROM root AS unhealthy-server
HEALTHCHECK --interval=1s --timeout=1m --retries=1 CMD ["sh", "-c", "echo ill; exit 1"]
CMD ["sleep", "infinity"]

FROM unhealthy-server AS healthcheck-removed
HEALTHCHECK NONE
CMD ["true"]
