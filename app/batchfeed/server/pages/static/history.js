// The rates of the queue on screen, over the last two minutes.

const RATE_SECONDS = 10;
export const CHART_SECONDS = 110;

let watched = null;

// The server's own history starts the chart, averaged as the rates that continue it are.
function start({ enqueued, delivered }, now) {
  const mean = (counts, end) => counts.slice(end - RATE_SECONDS, end).reduce((sum, each) => sum + each) / RATE_SECONDS;
  const points = [];
  for (let end = RATE_SECONDS; end <= enqueued.length; end++) {
    points.push({
      at: now - (enqueued.length - end) - 0.5,
      enqueued: mean(enqueued, end),
      delivered: mean(delivered, end),
    });
  }
  return points;
}

export function ratesOf(queue) {
  const now = performance.now() / 1000;
  const identity = `${queue.incarnation}/${queue.subscription}`;
  const goesOn = watched?.identity === identity && now - watched.points.at(-1).at <= RATE_SECONDS;
  const points = goesOn ? watched.points : start(queue.history, now);
  points.push({ at: now, enqueued: queue.enqueue_rate, delivered: queue.delivery_rate });
  watched = { identity, points: points.filter((point) => now - point.at <= CHART_SECONDS) };
  return watched.points.map((point) => ({ ...point, age: now - point.at }));
}
