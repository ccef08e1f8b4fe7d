// Small charts. Series differ in dash, fill and label as well as in colour.

import { h, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [420, 210, 38, 20, 14, 36];
const DASHES = ["none", "7 3", "2 3", "10 3 2 3"];

function axis(largest, isWhole = false) {
  const rough = Math.max(largest, 1e-3) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((factor) => factor * unit >= rough) * unit, isWhole ? 1 : 0);
  const count = Math.max(Math.ceil(largest / step), 1);
  return { end: count * step, ticks: Array.from({ length: count + 1 }, (_, n) => +(n * step).toPrecision(6)) };
}

const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

/** `draw` is given functions from data to picture coordinates. `xTicks` are [place, text] pairs. */
function chart({ title, xName, xEnd, xTicks, yAxis }, draw) {
  const x = (value) => LEFT + (value / xEnd) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - (value / yAxis.end) * (HEIGHT - TOP - BOTTOM);
  const label = (text, atX, atY, anchor) => svg("text", { x: atX, y: atY, "text-anchor": anchor }, String(text));
  const picture = svg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    yAxis.ticks.map((tick) => [
      svg("line", { class: "rule", x1: LEFT, x2: WIDTH - RIGHT, y1: y(tick), y2: y(tick) }),
      label(tick, LEFT - 6, y(tick) + 4, "end"),
    ]),
    xTicks.map(([place, text]) => label(text, x(place), HEIGHT - BOTTOM + 15, "middle")),
    label(xName, x(xEnd / 2), HEIGHT - 3, "middle"),
    draw(x, y),
  );
  return h("figure", {}, h("figcaption", {}, title), picture);
}

const column = (x, y, place, height, attributes) =>
  svg("rect", { x: x(place + 0.12), width: x(0.76) - x(0), y: y(height), height: y(0) - y(height), ...attributes });

/** Each record has a trace. @param {{number: number, record: LabRecord}[]} lanes */
export function tokensOverTime(lanes) {
  const { end, ticks } = axis(highest(lanes.map(({ record }) => record.tokens.at(-1).seconds)));
  const yAxis = axis(highest(lanes.map(({ record }) => record.tokens.length)), true);
  const frame = {
    title: "Tokens over time, by lane",
    xName: "seconds",
    xEnd: end,
    xTicks: ticks.map((t) => [t, t]),
    yAxis,
  };
  return chart(frame, (x, y) =>
    lanes.map(({ number, record: { tokens } }) => {
      const steps = tokens.map(({ seconds }, index) => `H${x(seconds).toFixed(1)}V${y(index + 1).toFixed(1)}`);
      const [endX, endY] = [x(tokens.at(-1).seconds), y(tokens.length)];
      return svg(
        "g",
        { class: `series series-${(number - 1) % 4}` },
        svg("path", { d: `M${x(0)} ${y(0)}${steps.join("")}`, "stroke-dasharray": DASHES[(number - 1) % 4] }),
        svg("circle", { cx: endX, cy: endY, r: 8 }),
        svg("text", { x: endX, y: endY + 4, "text-anchor": "middle" }, number),
      );
    }),
  );
}

/** @param {{number: number, record: LabRecord}} lane */
export function draftsByRound({ number, record }) {
  const sampled = record.tokens.filter(({ origin }) => origin !== "prefix");
  const rounds = [...Map.groupBy(sampled, ({ round }) => round).values()].map((tokens) => ({
    drafted: tokens[0].draft_length,
    accepted: tokens.filter(({ origin }) => origin === "draft").length,
  }));
  const xTicks = axis(rounds.length, true)
    .ticks.filter((tick) => tick && tick <= rounds.length)
    .map((tick) => [tick - 0.5, tick]);
  const title = `Lane ${number}: drafted (outline) and accepted (filled)`;
  const yAxis = axis(highest(rounds.map(({ drafted }) => drafted)), true);
  return chart({ title, xName: "round", xEnd: rounds.length, xTicks, yAxis }, (x, y) =>
    rounds.map(({ drafted, accepted }, place) => [
      column(x, y, place, accepted, { class: "filled" }),
      column(x, y, place, drafted, { class: "outline" }),
    ]),
  );
}

/** `bars` are [label, height or null] pairs. */
export function barChart(title, xName, bars) {
  const xTicks = bars.map(([text], place) => [place + 0.5, text]);
  const yAxis = axis(highest(bars.map(([, height]) => height ?? 0)));
  return chart({ title, xName, xEnd: bars.length, xTicks, yAxis }, (x, y) =>
    bars.map(([, height], place) => column(x, y, place, height ?? 0, { class: "filled" })),
  );
}
