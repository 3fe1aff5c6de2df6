"""Seeded text of the kinds that prompts hold: prose in several languages, code and JSON."""

import json

_WORDS = {
    "English": "the of to and a in is you that it for on with as your this be or are not if order "
    "account refund customer days must before after check policy item return payment card change "
    "address flight booking cancel confirm always never support ticket price plan within only each "
    "delivery warehouse invoice late missing broken replace member upgrade seat baggage fee",
    "German": "der die das und ist nicht mit für auf ein eine zu von wir Sie bitte Bestellung "
    "Rechnung Lieferung Konto prüfen ändern zurück Tage Kunde Zahlung Adresse immer nur wenn nach "
    "Größe Gebühr Flug Buchung stornieren bestätigen Lager fehlt kaputt ersetzen Mitglied Preis",
    "Russian": "и в не на что по это для или если заказ счёт возврат клиент дней нужно после "
    "проверить товар оплата карта адрес рейс бронь отменить всегда никогда цена только каждый "
    "доставка склад поздно сломан заменить участник место багаж сбор",  # noqa: RUF001
    "Chinese": "的 是 在 请 不 和 订单 退款 客户 账户 必须 之前 之后 检查 政策 商品 支付 地址 航班 "
    "取消 确认 总是 价格 只有 每个 配送 仓库 发票 损坏 更换 会员 座位 行李 费用 我们 可以 需要",
}
LANGUAGES = list(_WORDS)
_NAMES = ["path", "rows", "total", "cache", "value", "index", "limit", "retry", "user", "order"]


class Writer:
    def __init__(self, random, language):
        self.random = random
        self._words = _WORDS[language].split()
        # Common words recur as they do in real text, and so do short phrases.
        self._weights = [1 / (rank + 3) for rank in range(len(self._words))]
        self._space, self._stop = ("", "\u3002") if language == "Chinese" else (" ", ".")

    def sentence(self, stop=None):
        words = self.random.choices(self._words, self._weights, k=self.random.randint(7, 16))
        return self._space.join(words).capitalize() + (stop or self._stop)

    def paragraph(self, least, most=None):
        count = self.random.randint(least, most or least)
        return self._space.join(self.sentence() for _ in range(count))

    def document(self, paragraphs):
        return "\n\n".join(self.paragraph(3, 6) for _ in range(paragraphs))

    def code(self):
        functions = []
        for _ in range(self.random.randint(2, 4)):
            a, b, c, d = self.random.sample(_NAMES, 4)
            functions.append(
                f"def {a}_of_{b}(self, {c}, {d}=None):\n"
                f"    if {d} is None:\n        {d} = self.{a}[{self.random.randrange(99)}]\n"
                f"    for {b} in {c}:\n        {d} += {b}.{a} * {self.random.random():.3f}\n"
                f"    return {d}"
            )
        return "```python\n" + "\n\n\n".join(functions) + "\n```"

    def table(self):
        """Rows of one schema, as every call of a tool returns them."""
        rows = [
            {
                "order_id": f"W{self.random.randrange(10**7)}",
                "status": self.random.choice(["pending", "delivered", "cancelled"]),
                "amount": {"currency": "EUR", "value": self.random.randrange(10**5) / 100},
                "gift_wrapped": self.random.random() < 0.2,
            }
            for _ in range(self.random.randint(2, 7))
        ]
        return json.dumps(rows, indent=self.random.choice([None, None, 2]))

    def tool(self, name):
        properties = {
            key: {"type": "string", "description": self.sentence()}
            for key in self.random.sample(_NAMES, 3)
        }
        parameters = {"type": "object", "properties": properties}
        function = {"name": name, "description": self.paragraph(2), "parameters": parameters}
        return {"type": "function", "function": function}
