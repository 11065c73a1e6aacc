"""The processes in which users' environments, agents and tools run, outside the controller.

    controller                      each node
    WorkerPool --fork, kill-->      fork server (fork_server.py)
        |                             |- shared worker: lives for the attempt, and serves many episodes
        `------Channel, over TCP----  `- private worker: serves one episode, and is then killed

Tools, and environments that use `Episode.ask`, run in a shared worker, where they can keep state between episodes.
An agent gets a private worker for each episode. If a shared worker dies, its work in progress is repeated. Work that
may have caused the crash is repeated in private workers, so that a second crash affects only the episode at fault.
"""
