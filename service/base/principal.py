"""Who a request acts for."""

from dataclasses import dataclass

ADMIN = "admin"
"""The owner of what the administrator creates. No tenant can have this name."""


@dataclass(frozen=True)
class Principal:
    tenant: str

    @property
    def is_admin(self) -> bool:
        return self.tenant == ADMIN
