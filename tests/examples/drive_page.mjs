// Uses the example's page as a visitor would. Arguments: Chromium's path, the page's address, a folder for results.
import { createRequire } from "node:module";
import { join } from "node:path";

const { chromium } = createRequire(new URL("../../examples/browser/", import.meta.url))("playwright-core");
const [executablePath, address, folder, ...models] = process.argv.slice(2);
const quiet = ["gpu", "quic", "background-networking", "component-update", "sync"].map((what) => `--disable-${what}`);
const browser = await chromium.launch({ executablePath, args: ["--no-first-run", ...quiet] });
try {
  const page = await browser.newPage({ viewport: { width: 1100, height: 860 } });
  page.setDefaultTimeout(120_000);
  const seen = { errors: [], requests: [] };
  page.on("pageerror", (error) => seen.errors.push(error.message));
  page.on("request", (request) => seen.requests.push(request.url()));
  const settled = async (pattern) => {
    const status = page.locator("#status", { hasText: new RegExp(`${pattern}|Cannot start|Stopped`) });
    if (!new RegExp(pattern).test(await status.textContent())) throw new Error(await status.textContent());
  };
  const curve = () => page.locator("#curve").evaluate((canvas) => canvas.toDataURL());

  await page.goto(address);
  await settled("Ready");
  const empty = await curve();
  await page.getByRole("button", { name: "Train" }).click();
  await settled("Finished");
  await page.getByRole("button", { name: "Train more" }).waitFor();
  seen.drewCurve = (await curve()) !== empty;
  seen.accuracy = await page.locator("#accuracy").textContent();
  for (const name of ["Save weights", "Save losses"]) {
    const [file] = await Promise.all([page.waitForEvent("download"), page.getByRole("button", { name }).click()]);
    await file.saveAs(join(folder, file.suggestedFilename()));
  }
  await page.screenshot({ path: join(folder, "page.png"), fullPage: true });
  await page.getByRole("button", { name: "Reset" }).click();
  await settled("Ready");
  seen.wasReset = (await curve()) === empty;

  seen.loads = await page.evaluate(async (names) => {
    const { InferenceSession } = await import("./ort.wasm.min.mjs");
    const loads = {};
    for (const name of names) loads[name] = await InferenceSession.create(name).then(() => true, () => false);
    return loads;
  }, models);
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}
