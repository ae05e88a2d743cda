"""The messages, sockets and keys with which the processes of a cluster communicate."""
