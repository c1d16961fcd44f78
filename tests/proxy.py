"""A TCP proxy on loopback that cuts connections, or silences them as a broken network does."""

import socket
import threading
from contextlib import suppress


class Link:
    """One connection. While it is silent both ends stay open, and what they send is kept, as is their closing."""

    def __init__(self, client, server):
        self.client, self.server, self.flowing = client, server, threading.Event()
        self.is_reply_silenced = False

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Stands before the port `target`. It counts the connections it has `accepted`, and the traps `sprung`."""

    def __init__(self, target):
        self.target, self.listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.lock, self.links, self.traps = threading.Lock(), set(), {}
        self.accepted = self.sprung = 0
        self.silences_new = self.is_closed = False
        self.acceptor = threading.Thread(target=self._accept, daemon=True)

    def __enter__(self):
        self.acceptor.start()
        return self

    def __exit__(self, *details):
        self.is_closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # closing a socket does not end a wait in accept
        self.acceptor.join()
        self.listener.close()
        for link in self.links.copy():
            link.cut()
        self.resume()

    def url(self, direct):
        """Traps have to read the messages, so nothing is encrypted."""
        return direct.replace(f":{self.target}/", f":{self.port}/") + "?sslmode=disable"

    def silence(self, new_too=False):
        with self.lock:
            self.silences_new = new_too
            for link in self.links:
                link.flowing.clear()

    def resume(self):
        """What was kept arrives now, however late that is."""
        with self.lock:
            self.silences_new = False
            for link in self.links:
                link.is_reply_silenced = False
                link.flowing.set()

    def trap(self, marker, fate):
        """Decide the fate of the next request that holds `marker`.

        The client is cut off `before` or `after` the request reaches the server, or while it is `delayed` until
        `resume`. Or the connection falls silent, with a `silent request`, a `silent reply`, or after `half a request`.
        """
        self.traps[marker.encode()] = fate

    def _accept(self):
        while True:
            client = self.listener.accept()[0]
            if self.is_closed:
                return client.close()
            self.accepted += 1
            threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, socket.socket() as server:
            if server.connect_ex(("127.0.0.1", self.target)):
                return
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = Link(client, server)
            with self.lock:
                self.links.add(link)
                if not self.silences_new:
                    link.flowing.set()
            replies = threading.Thread(target=self._pass_replies, args=[link], daemon=True)
            replies.start()
            self._pass_requests(link)
            replies.join()
            with self.lock:
                self.links.remove(link)

    def _pass_requests(self, link):
        with suppress(OSError):
            while (data := link.client.recv(1 << 16)) and (data := self._after_traps(link, data)):
                link.flowing.wait()
                link.server.sendall(data)
        link.flowing.wait()
        with suppress(OSError):
            link.server.shutdown(socket.SHUT_WR)

    def _pass_replies(self, link):
        with suppress(OSError):
            while data := link.server.recv(1 << 16):
                if link.is_reply_silenced:
                    link.flowing.clear()
                link.flowing.wait()
                link.client.sendall(data)
        link.flowing.wait()
        link.cut()

    def _after_traps(self, link, data):
        """What is still to be passed on."""
        with self.lock:
            fate = next((self.traps.pop(marker) for marker in list(self.traps) if marker in data), None)
            self.sprung += fate is not None
            if fate == "half a request":
                link.server.sendall(data[: len(data) // 2])
                data = data[len(data) // 2 :]
            if fate in ("delayed", "silent request", "half a request"):
                link.flowing.clear()
            if fate == "silent reply":
                link.is_reply_silenced = True
            if fate in ("before", "after", "delayed"):
                link.client.shutdown(socket.SHUT_RDWR)
        return b"" if fate == "before" else data
