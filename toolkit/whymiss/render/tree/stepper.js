// Step through a tree's requests, or play them. Above the slider, bars give the hit rate over the log.
import { make } from "../explorer/dom.js";
import { percent } from "./side.js";

const PLAY_MILLISECONDS = { whole: 20_000, shortest: 40, longest: 700 };

export const control = (text, title, onclick) => make("button", { title, "aria-label": title, onclick }, text);

export class Stepper {
  /** `onStep(index, isPassing)` is given a step or -1, and `onSpan` a span of the log. */
  constructor(spans, onStep, onSpan) {
    this.onStep = onStep;
    this.slider = make("input", { type: "range", "aria-label": "Request", oninput: () => this.go(this.slider.valueAsNumber) });
    this.player = control("Play", "Play the log", () => (this.timer ? this.go(this.slider.valueAsNumber) : this.play()));
    const arrows = [control("◀", "Previous request", () => this.move(-1)), control("▶", "Next request", () => this.move(1))];
    for (const arrow of arrows) {
      arrow.onkeydown = ({ key }) => {
        const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
        if (by) this.move(by);
      };
    }
    const bar = (span) => {
      const title = `${span.label}: ${percent(span.rate)} hit. Click to show only these.`;
      return make("button", { title, tabindex: -1, style: `--wm-share:${percent(span.rate)}`, onclick: () => onSpan(span) });
    };
    const track = make("div.wm-tree-track", {}, make("div.wm-tree-spans", {}, ...spans.map(bar)), this.slider);
    this.element = make("div.wm-tree-bar", { hidden: !spans.length }, this.player, ...arrows, track, make("span.wm-label", {}, "hit rate over the log"));
  }

  /** The slider's last place, after every step in `order`, stands for the whole log. */
  show(order, index) {
    this.order = order;
    this.slider.max = order.length;
    this.slider.value = order.includes(index) ? order.indexOf(index) : order.length;
  }

  go(place) {
    this.pause();
    this.onStep(this.order[place] ?? -1, false);
  }

  move(by) {
    const places = this.order.length + 1;
    this.go((this.slider.valueAsNumber + by + places) % places);
  }

  play() {
    const { whole, shortest, longest } = PLAY_MILLISECONDS;
    const advance = () => {
      const place = (this.slider.valueAsNumber + 1) % (this.order.length + 1);
      if (place < this.order.length) this.onStep(this.order[place], true);
      else this.go(place);
    };
    this.timer = setInterval(advance, Math.min(Math.max(whole / this.order.length, shortest), longest));
    this.player.textContent = "Pause";
    advance();
  }

  pause() {
    this.timer = clearInterval(this.timer);
    this.player.textContent = "Play";
  }
}
