"""The deterministic asyncio event loop that workflow code runs on."""
