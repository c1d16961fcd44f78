"""The functions that order.yaml names."""

import logging
from typing import Any

from perdure.core.effect_info import EffectInfo
from perdure.demo.provider import Provider


def charge(input: dict[str, Any], effect: EffectInfo, deps: Provider) -> str:
    return deps.charge(effect.idempotency_key, input["order"], input["cents"], input["card"])


def refund(input: dict[str, Any], effect: EffectInfo, deps: Provider) -> str:
    return deps.refund(effect.idempotency_key, input["order"], input["cents"])


def ask_warehouse(context: dict[str, Any]) -> None:
    logging.getLogger(__name__).info("The warehouse is asked to pack %r", context["order"])


def write_invoice(input: dict[str, Any]) -> str:
    return f"invoice-{input['order']}"
