"""Running a short command at a server in less time than it takes to import trio.

`client` starts the command over a blocking socket, and sees it through if all goes plainly. It
handles nothing else: on an error, a signal, more input or a long wait, `takeover` has the ordinary
client resume its session, as after a broken connection.
"""
