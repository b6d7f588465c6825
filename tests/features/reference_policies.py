"""The four eviction policies on Python lists, oldest first."""


class Lru:
    def __init__(self, capacity):
        self.capacity, self.queue, self.uses = capacity, [], {}

    def read(self, keys):
        """Look a whole batch up, then admit what it missed. Returns the missing keys."""
        missing = [key for key in keys if key not in self.uses]
        for key in keys:
            if key in self.uses:
                self.hit(key)
        for key in missing:
            if key not in self.uses and self.capacity:
                self.admit(key)
        return missing

    def admit(self, key):
        if len(self.uses) == self.capacity:
            del self.uses[self.evict()]
        self.queue.append(key)
        self.uses[key] = 0

    def hit(self, key):
        self.queue.remove(key)
        self.queue.append(key)

    def evict(self):
        return self.queue.pop(0)


class Clock(Lru):
    def hit(self, key):
        self.uses[key] = 1

    def evict(self):
        while self.uses[self.queue[0]]:
            self.uses[self.queue[0]] = 0
            self.queue.append(self.queue.pop(0))
        return self.queue.pop(0)


class Sieve(Clock):
    hand = 0

    def evict(self):
        while self.uses[self.queue[self.hand]]:
            self.uses[self.queue[self.hand]] = 0
            self.hand = (self.hand + 1) % len(self.queue)
        victim = self.queue.pop(self.hand)
        if self.hand == len(self.queue):
            self.hand = 0
        return victim


class S3Fifo(Lru):
    def __init__(self, capacity):
        super().__init__(capacity)
        self.small, self.ghosts = [], []

    def hit(self, key):
        self.uses[key] = min(self.uses[key] + 1, 3)

    def admit(self, key):
        returned = key in self.ghosts
        self.ghosts = [None if ghost == key else ghost for ghost in self.ghosts]
        if len(self.uses) == self.capacity:
            del self.uses[self.evict()]
        (self.queue if returned else self.small).append(key)
        self.uses[key] = 0

    def evict(self):
        while len(self.small) >= max(1, self.capacity // 10):
            key = self.small.pop(0)
            if not self.uses[key]:
                self.ghosts = [*self.ghosts, key][-self.capacity :]
                return key
            self.uses[key] = 0
            self.queue.append(key)
        while self.uses[self.queue[0]]:
            self.uses[self.queue[0]] -= 1
            self.queue.append(self.queue.pop(0))
        return self.queue.pop(0)


POLICIES = {"lru": Lru, "clock": Clock, "sieve": Sieve, "s3-fifo": S3Fifo}
