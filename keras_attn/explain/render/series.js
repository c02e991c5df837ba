
// Of a track, the key that lies at `step`; or the largest within three pixels, if keys are narrower than one.
function keyAt(track, weights, step, stepsPerPixel) {
  const at = (x) => clamp((x - track.extent[0]) / track.stride, weights.length);
  const reach = stepsPerPixel > track.stride ? 3 * stepsPerPixel : 0;
  let best = at(step);
  for (let key = at(step - reach); key <= at(step + reach); key++) {
    if (weights[key] > weights[best]) best = key;
  }
  return best;
}

// Each column of a strip has its largest weight, so that a single step still shows.
function paintStrip(canvas, weights, keys, ...colouring) {
  const columns = Math.min(keys, Math.max(canvas.offsetWidth, 200));
  const peaks = new Float32Array((weights.length / keys) * columns);
  weights.forEach((weight, i) => {
    const place = Math.floor(i / keys) * columns + Math.floor(((i % keys) * columns) / keys);
    if (Math.abs(weight) > Math.abs(peaks[place])) peaks[place] = weight;
  });
  paint(canvas, columns, peaks, ...colouring);
}

function addSeries(chart) {
  const { steps, channels, tracks, values: base64, scores: signed } = JSON.parse(chart.dataset.series);
  const [values, scores] = [decode(base64), signed && unpack(signed)];
  for (const track of tracks) {
    for (const name of ["weights", "row_weights"]) track[name] = unpack(track[name]);
  }
  for (const canvas of chart.querySelectorAll(".strip canvas")) {
    const track = tracks[canvas.closest(".lane").dataset.track];
    paintStrip(canvas, track.row_weights, track.weights.length);
  }
  const scoresOf = (channel) => scores.subarray(channel * steps.length, (channel + 1) * steps.length);
  chart.querySelectorAll(".ground").forEach((canvas, channel) =>
    paintStrip(canvas, scoresOf(channel), steps.length, FOR, largest(scores)));
  // With no track, the pointer finds the step that counted most.
  const bySteps = scores && { extent: [0], stride: 1, weights: steps.map((_, step) => largest(channels.map((_, n) => scoresOf(n)[step] || 1e-30))) };
  const cursor = chart.querySelector(".cursor");
  const line = (name, text, className = "") => make("p", { className }, isolated(name), ` ${text}`);

  chart.addEventListener("pointerleave", () => (cursor.hidden = true));
  chart.addEventListener("pointermove", (event) => {
    const box = chart.querySelector("svg").getBoundingClientRect();
    const stepsPerPixel = steps.length / box.width;
    const lane = event.target.closest("[data-track]");
    const pointed = tracks[lane?.dataset.track ?? tracks.length - 1] ?? bySteps;
    const keys = pointed.weights.length;
    const strip = lane?.querySelector(".strip");
    const [row] = strip ? cellAt(event, strip, pointed.rows.length, 1) : [];
    const weights = strip ? pointed.row_weights.subarray(row * keys, (row + 1) * keys) : pointed.weights;

    let place = (event.clientX - box.left) * stepsPerPixel;
    const key = keyAt(pointed, weights, place, stepsPerPixel);
    if (stepsPerPixel > pointed.stride) place = pointed.extent[0] + (key + 0.5) * pointed.stride;
    const step = clamp(place, steps.length);

    const lines = channels.map((name, channel) => {
      const value = values.getFloat64(8 * (step * channels.length + channel), true);
      const text = Number.isNaN(value) ? "missing" : Math.abs(value) < 1e6 ? Number(value.toPrecision(6)) : Math.round(value);
      return line(name, scores ? `${text} (score ${formatSigned(scoresOf(channel)[step])})` : text);
    });
    for (const track of tracks) {
      if (place < track.start || place > track.extent[1] + (track.length - track.stride) / 2) continue;
      const weight = track.weights[keyAt(track, track.weights, place, 0)];
      lines.push(line(track.title.replace(/ · (?!rollout).*/, ""), format(weight), "weight"));
      if (strip && track === pointed) lines.push(line(`↳ ${track.rows[row]}`, format(weights[key]), "weight"));
    }
    showTip(event, line(/^\d+$/.test(steps[step]) ? `step ${steps[step]}` : steps[step], ""), ...lines);

    const [from, span] = lane ? [pointed.start + key * pointed.stride, pointed.length] : [step, 1];
    const [left, right] = [from, from + span].map((x) => Math.max(0, Math.min(x / steps.length, 1)));
    Object.assign(cursor.style, { left: `${100 * left}%`, width: `${100 * (right - left)}%` });
    cursor.hidden = false;
    event.stopPropagation();
  });
}

document.querySelectorAll(".series").forEach(addSeries);
